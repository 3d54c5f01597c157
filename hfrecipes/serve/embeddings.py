"""OpenAI's embeddings."""

import base64
import json
import struct
from dataclasses import replace

from fastapi import Request, Response

from hfrecipes.generate.options import GenerationOptions
from hfrecipes.runs.writing import Json, to_json
from hfrecipes.serve.bodies import EmbeddingRequest
from hfrecipes.serve.call import answer
from hfrecipes.serve.guard import Refusal
from hfrecipes.serve.worker import Ticket, Worker

_MOST_TEXTS = 2048  # As OpenAI takes.
_TEXTS_AT_ONCE = 64  # The rest wait outside the queue, and leave its places to other clients.
_NO_TOKENS = (
    "input has token ids, which mean other words to this model than to OpenAI's. Send the texts: "
    "LangChain does with check_embedding_ctx_length=False."
)


async def embed(
    worker: Worker, name: str, defaults: GenerationOptions, body: EmbeddingRequest, request: Request
) -> Response:
    if not worker.generator.predictor.gives_vectors:
        raise Refusal(400, "This model gives no vectors. Serve a run of the recipe embed.")
    given = [body.input] if isinstance(body.input, str) else body.input
    texts = [text for text in given if isinstance(text, str)]
    if len(texts) < len(given):
        raise Refusal(400, _NO_TOKENS, param="input")
    if not 1 <= len(texts) <= _MOST_TEXTS:
        raise Refusal(400, f"input takes from 1 to {_MOST_TEXTS:,} texts.", param="input")
    side = {"_side": body.input_type} if body.input_type else {}
    tickets = [
        Ticket(replace(each, row=each.row | side), defaults) for each in worker.generator.requests(texts, defaults)
    ]
    for first in range(0, len(tickets), _TEXTS_AT_ONCE):
        await answer(worker, tickets[first : first + _TEXTS_AT_ONCE], request)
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
