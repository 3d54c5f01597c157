"""OpenAI's embeddings."""

import base64
import json
import struct
from contextlib import aclosing
from dataclasses import replace

from fastapi import Request, Response

from hfrecipes.generate.options import GenerationOptions
from hfrecipes.runs import Json, to_json
from hfrecipes.serve.bodies import EmbeddingRequest
from hfrecipes.serve.call import events
from hfrecipes.serve.guard import Refusal
from hfrecipes.serve.worker import Ticket, Worker


async def embed(
    worker: Worker, name: str, defaults: GenerationOptions, body: EmbeddingRequest, request: Request
) -> Response:
    if not worker.generator.predictor.gives_vectors:
        raise Refusal(400, "This model gives no vectors. Serve a run of the recipe embed.")
    rows = worker.generator.requests([body.input] if isinstance(body.input, str) else body.input, defaults)
    side = {"_side": body.input_type} if body.input_type else {}
    tickets = [Ticket(replace(each, row=each.row | side), defaults) for each in rows]
    async with aclosing(events(worker, tickets, request, pieces=False)) as done:
        async for _ in done:
            pass
    data: list[Json] = []
    for at, (found,) in enumerate(ticket.result.result() for ticket in tickets):
        if found.status == "refused":
            raise Refusal(400, f"input {at + 1}: {found.note}", param="input")
        vector = json.loads(found.output)
        if body.encoding_format == "base64":
            vector = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
        data.append(
            {"object": "embedding", "index": at, "embedding": vector} | ({"note": found.note} if found.note else {})
        )
    read = sum(ticket.listener.tokens[0] for ticket in tickets if ticket.listener.tokens)
    whole = {"object": "list", "model": name, "data": data, "usage": {"prompt_tokens": read, "total_tokens": read}}
    return Response(to_json(whole), media_type="application/json")
