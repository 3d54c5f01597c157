"""OpenAI's chat completions and embeddings. For a recipe that is no chat, the last user message is its input."""

import base64
import json
import struct
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.requests import ClientDisconnect

from hfrecipes.errors import UserError
from hfrecipes.generate.batches import Generation, Generator
from hfrecipes.generate.engine import batched
from hfrecipes.generate.options import GenerationOptions, Streamer
from hfrecipes.modeling.conversation import uses_tools
from hfrecipes.modeling.tool_calls import from_output
from hfrecipes.runs.writing import Json, to_json
from hfrecipes.serve.requests import ChatRequest, EmbeddingRequest, Refusal, answer, events, read_body
from hfrecipes.serve.worker import Ticket, Worker


async def complete(worker: Worker, name: str, defaults: GenerationOptions, request: Request) -> Response:
    body = await read_body(request, ChatRequest)
    tickets = _tickets(worker.generator, defaults, body)
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}
    if not body.stream:
        choices = []
        for at, generation in enumerate(await answer(worker, tickets, request)):
            message, ending = _reply(tickets[at], generation, body)
            choices.append({"index": at, "message": {"role": "assistant", **message}, **ending})
        return JSONResponse(head | {"object": "chat.completion", "choices": choices, "usage": _usage(tickets)})
    choices_of_chunks = _deltas(worker, tickets, body, request)
    first = await anext(choices_of_chunks)  # So that a refusal still has a status of its own.

    def line(choices: list[Json], **more: Json) -> str:
        return f"data: {to_json(head | {'object': 'chat.completion.chunk', 'choices': choices, **more})}\n\n"

    async def lines() -> AsyncGenerator[str]:
        async with aclosing(choices_of_chunks):
            for at in range(len(tickets)):
                yield line([{"index": at, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}])
            yield line([first])
            try:
                async for choice in choices_of_chunks:
                    yield line([choice])
            except (Refusal, UserError, ClientDisconnect) as error:
                yield f"data: {to_json(Refusal.of(error).as_json())}\n\n"
                return
        if body.stream_options and body.stream_options.include_usage:
            yield line([], usage=_usage(tickets))
        yield "data: [DONE]\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


_MOST_TEXTS = 2048  # As OpenAI takes.
_TEXTS_AT_ONCE = 64  # The rest wait outside the queue, and leave its places to other clients.
_NO_TOKENS = (
    "input has token ids, which mean other words to this model than to OpenAI's. Send the texts: "
    "LangChain does with check_embedding_ctx_length=False."
)


async def embed(worker: Worker, name: str, defaults: GenerationOptions, request: Request) -> Response:
    body = await read_body(request, EmbeddingRequest)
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
    generations, data = list[Generation](), list[Json]()
    for some in batched(tickets, _TEXTS_AT_ONCE):
        generations += await answer(worker, some, request)
    for at, found in enumerate(generations):
        if found.status == "refused":
            raise Refusal(400, f"input {at + 1}: {found.note}", param="input")
        vector = json.loads(found.output)
        if body.encoding_format == "base64":
            vector = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
        note = {"note": found.note} if found.note else {}
        data.append({"object": "embedding", "index": at, "embedding": vector, **note})
    read = sum(ticket.streamer.tokens[0] for ticket in tickets if ticket.streamer.tokens)
    whole = {"object": "list", "model": name, "data": data, "usage": {"prompt_tokens": read, "total_tokens": read}}
    return Response(to_json(whole), media_type="application/json")


def _tickets(generator: Generator, defaults: GenerationOptions, body: ChatRequest) -> list[Ticket]:
    predictor, turns = generator.predictor, [message.as_turn() for message in body.messages]
    if not (asked := [turn["content"] for turn in turns if turn["role"] == "user"]):
        raise Refusal(400, "messages has none from the user.", param="messages")
    if turns[-1]["role"] == "assistant":
        raise Refusal(400, "messages ends with the assistant's turn, so there is nothing to answer.", param="messages")
    if body.stops and (predictor.takes_restrictions or predictor.verse_options):
        raise Refusal(400, "stop would cut what this recipe guarantees. Leave it out.", param="stop")
    if not predictor.writes_text:  # Its answer is short, and never sampled, as these ask.
        if (body.n or 1) > 1:
            raise Refusal(400, "n must be 1, since this recipe has one answer to an input.", param="n")
        unasked = {"max_tokens": None, "max_completion_tokens": None, "temperature": body.temperature or None}
        body = body.model_copy(update=unasked | {"top_p": body.top_p or None})
    if (body.offered or uses_tools(turns)) and not generator.recipe.data.is_conversation:
        raise Refusal(400, "This recipe calls no tools. Leave them out.", param="tools")
    tools = {"tools": body.offered} if body.offered else {}
    given = {generator.recipe.data.input_columns[0]: turns, **tools} if predictor.takes_turns else asked[-1]
    (row,) = generator.requests([given], defaults)
    preset = getattr(generator.recipe.objective, "generation", {})
    return [
        Ticket(row, replace(body.options(choice, preset).over(defaults), samples=1), Streamer(stops=body.stops))
        for choice in range(body.n or 1)
    ]


async def _deltas(worker: Worker, tickets: list[Ticket], body: ChatRequest, request: Request) -> AsyncGenerator[Json]:
    """With tools a reply comes in one piece, since its start does not tell whether a call follows."""
    async with aclosing(events(worker, tickets, request, pieces=not body.offered)) as coming:
        async for at, news in coming:
            if isinstance(news, str):
                yield {"index": at, "delta": {"content": news}, "finish_reason": None}
                continue
            pieces: list[str] = []
            tickets[at].streamer.on_text = pieces.append
            message, ending = _reply(tickets[at], news[0], body)
            for delta in [message] if body.offered else [{"content": piece} for piece in pieces]:
                yield {"index": at, "delta": delta, "finish_reason": None}
            yield {"index": at, "delta": {}, **ending}


def _reply(ticket: Ticket, generation: Generation, body: ChatRequest) -> tuple[Json, Json]:
    """The message, and the last fields of its choice. OpenAI has no `status`, `note` or `confidence`."""
    if generation.status == "refused":
        raise UserError(generation.note)
    text, stopped = ticket.streamer.finish(generation.output)
    content, calls = from_output(text) if body.offered else (text, [])
    status = "ok" if stopped and generation.status == "cut_off" else generation.status
    reason = "length" if status == "cut_off" else "tool_calls" if calls else "stop"
    ending: Json = {"finish_reason": reason, "status": status, "note": generation.note}
    if generation.confidence is not None:
        ending["confidence"] = generation.confidence
    if not calls:
        return {"content": text}, ending
    functions = [{"name": name, "arguments": to_json(arguments)} for name, arguments in calls]
    listed = [
        {"index": at, "id": uuid.uuid4().hex[:9], "type": "function", "function": function}  # Mistral's takes nine.
        for at, function in enumerate(functions)
    ]
    return {"content": content or None, "tool_calls": listed}, ending


def _usage(tickets: list[Ticket]) -> Json:
    counts = [ticket.streamer.tokens or (0, 0) for ticket in tickets]
    read, generated = counts[0][0], sum(each for _, each in counts)
    return {"prompt_tokens": read, "completion_tokens": generated, "total_tokens": read + generated}
