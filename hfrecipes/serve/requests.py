"""What a request has to pass and may hold, its events while the worker has it, and the shape of every error."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import urlsplit

from fastapi import Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hfrecipes import limits
from hfrecipes.errors import UserError
from hfrecipes.generate.batches import Generation
from hfrecipes.generate.engine import TOO_LONG
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.runs.writing import Json
from hfrecipes.serve.worker import Ticket, Worker

Few = Annotated[int, Field(ge=1, le=limits.MAX_SERVED_SAMPLES)]
Tokens = Annotated[int, Field(ge=1, le=limits.MAX_SERVED_NEW_TOKENS)]
Temperature = Annotated[float, Field(ge=0, le=100)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Zero = Annotated[float, Field(ge=0, le=0)]

Body = TypeVar("Body", bound=BaseModel)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}

Event = tuple[int, str | list[Generation]]
"""A ticket's number, and a piece of its text or, last, its samples."""


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, body: Any) -> Any:
        """A null asks for nothing, whatever its name."""
        return {name: value for name, value in body.items() if value is not None} if isinstance(body, dict) else body


class Options(_Strict):
    samples: Few | None = None
    seed: int | None = None
    max_new_tokens: Tokens | None = None
    temperature: Temperature | None = None
    top_k: int | None = None
    top_p: float | None = None
    beams: Few | None = None
    form: str | None = None
    template: str | None = None
    start: str | None = None
    free: bool | None = None
    min_confidence: float | None = None
    precision: float | None = None
    avoid: str | list[str] | None = None
    words: int | str | tuple[int, int] | None = None

    def over(self, defaults: GenerationOptions) -> GenerationOptions:
        given = self.model_dump(exclude_none=True)
        if given.keys() & {"min_confidence", "precision"}:
            defaults = replace(defaults, min_confidence=None, precision=None)
        return replace(defaults, **given)


class Predict(_Strict):
    inputs: Annotated[list[str | dict[str, Any]], Field(max_length=limits.MAX_WAITING_INPUTS)] = []
    options: Options = Options()


class _Part(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    """Clients send back whatever fields a reply had, so others are let through."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None

    def as_turn(self) -> dict[str, Any]:
        text = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content or ""
        fields = self.model_dump(include={"tool_calls", "tool_call_id"}, exclude_none=True)
        return {"role": self.role.replace("developer", "system"), "content": text, **fields}


class _Streaming(BaseModel):
    include_usage: bool | None = None


class _Text(_Strict):
    type: Literal["text"]


class ChatRequest(_Strict):
    model: str | None = None
    messages: Annotated[list[Message], Field(min_length=1)]
    stream: bool | None = None
    stream_options: _Streaming | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] | None = None
    n: Few | None = None
    max_tokens: Tokens | None = None
    max_completion_tokens: Tokens | None = None
    temperature: Temperature | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    seed: int | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    # These are taken only where they ask for nothing.
    frequency_penalty: Zero | None = None
    presence_penalty: Zero | None = None
    logprobs: Literal[False] | None = None
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] | None = None
    parallel_tool_calls: Literal[True] | None = None
    response_format: _Text | None = None
    store: Literal[False] | None = None
    user: str | None = None
    metadata: dict[str, str] | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def offered(self) -> list[dict[str, Any]]:
        return [] if self.tool_choice == "none" else self.tools or []

    def options(self, choice: int, preset: Mapping[str, Any]) -> Options:
        """`preset` is the recipe's way of generating. Sampling has no `top_k` but the request's or the recipe's."""
        tokens = self.max_completion_tokens or self.max_tokens
        if self.temperature == 0 or self.top_p == 0:
            return Options(max_new_tokens=tokens, temperature=0)
        is_asked_to_sample = self.temperature or self.top_k is not None or (self.top_p or 1) < 1 or (self.n or 1) > 1
        if not (is_asked_to_sample or preset.get("do_sample")):
            return Options(max_new_tokens=tokens)
        return Options(
            max_new_tokens=tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=preset.get("top_k", 0) if self.top_k is None else self.top_k,
            seed=None if self.seed is None else self.seed + choice,
        )


class EmbeddingRequest(_Strict):
    model: str | None = None
    input: str | list[str] | list[int] | list[list[int]]
    encoding_format: Literal["float", "base64"] | None = None
    input_type: Literal["query", "passage", "document"] | None = None
    """Which of the model's prompts goes before the texts. OpenAI has no such field."""
    user: str | None = None


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        self.status, self.message, self.code, self.param = status, message, code, param

    @classmethod
    def of(cls, error: BaseException) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if isinstance(error, UserError):
            return cls(400, str(error), "context_length_exceeded" if str(error).startswith(TOO_LONG) else None)
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail)
        if isinstance(error, ClientDisconnect):
            return cls(400, "The client has left.")
        return cls(500, "The model failed on this request. The server's log has the cause.")

    def as_json(self) -> Json:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


async def respond_to_error(request: Request, error: Exception) -> JSONResponse:
    refusal = Refusal.of(error)
    return JSONResponse(refusal.as_json(), refusal.status, {"Retry-After": "1"} if refusal.status == 429 else None)


def admit(request: Request, key: str | None) -> None:
    """Without a key, no web page on another host may use the server through a browser on this one."""
    headers = request.headers
    if key:
        if not secrets.compare_digest(headers.get("authorization", "").encode("latin-1"), f"Bearer {key}".encode()):
            raise Refusal(401, "The API key is missing or wrong. Send `Authorization: Bearer KEY`.", "invalid_api_key")
        return
    own = {"localhost", "127.0.0.1", "::1", request.scope["server"][0]}
    try:
        names = {urlsplit(each).hostname for each in (f"//{headers.get('host', '')}", headers.get("origin")) if each}
    except ValueError:
        names = {None}
    if not names <= own:
        raise Refusal(403, "Without an API key, the server answers only to localhost, and to pages from there.")


async def read_body(request: Request, shape: type[Body]) -> Body:
    body, most = bytearray(), limits.MAX_BODY_BYTES
    too_large = Refusal(413, f"The body is past the limit of {most:,} bytes. Send fewer inputs at a time.")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    try:
        async with asyncio.timeout(limits.MAX_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > most:
                    raise too_large
        return shape.model_validate_json(body)
    except TimeoutError:
        raise Refusal(408, f"The body did not arrive within {limits.MAX_BODY_SECONDS} seconds.") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        said = "This server does not take it" if first["type"] == "extra_forbidden" else first["msg"]
        raise Refusal(400, f"{place or 'The body'}: {said}.", param=place or None) from None


async def events(worker: Worker, tickets: Sequence[Ticket], request: Request, *, pieces: bool) -> AsyncGenerator[Event]:
    """Until every ticket is done. They are withdrawn if the client leaves, if one fails, or if this is closed."""
    loop, queue = asyncio.get_running_loop(), asyncio.Queue[tuple[int, object] | None]()

    def post(at: int, news: object) -> None:
        with suppress(RuntimeError):  # The loop has ended.
            loop.call_soon_threadsafe(queue.put_nowait, (at, news))

    async def notice_leaving() -> None:
        await request.receive()  # After the body, only a disconnect can come.
        worker.withdraw(tickets)
        queue.put_nowait(None)

    for at, ticket in enumerate(tickets):
        ticket.streamer.on_text = partial(post, at) if pieces else None
        ticket.result.add_done_callback(partial(post, at))
    if not worker.submit(tickets):
        message = f"The queue is full, at {limits.MAX_WAITING_INPUTS} inputs. Try again soon."
        raise Refusal(429, message, "rate_limit_exceeded")
    watching, left = asyncio.create_task(notice_leaving()), len(tickets)
    try:
        while left:
            if (event := await queue.get()) is None:
                raise ClientDisconnect
            at, news = event
            if isinstance(news, str):
                yield at, news
            elif error := tickets[at].result.exception():
                raise Refusal.of(error)
            else:
                left -= 1
                yield at, tickets[at].result.result()
    finally:
        watching.cancel()
        worker.withdraw(tickets)


async def answer(worker: Worker, tickets: Sequence[Ticket], request: Request) -> list[Generation]:
    """All samples of each ticket in turn, once they are done."""
    samples = {at: news async for at, news in events(worker, tickets, request, pieces=False) if isinstance(news, list)}
    return [each for at in sorted(samples) for each in samples[at]]
