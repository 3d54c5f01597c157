"""What a request has to pass before it is read, and the shape of every error, which is OpenAI's."""

import asyncio
import secrets
from typing import TypeVar
from urllib.parse import urlsplit

from fastapi import Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hfrecipes.errors import UserError
from hfrecipes.generate.engine import TOO_LONG
from hfrecipes.limits import MAX_BODY_BYTES, MAX_BODY_SECONDS, MAX_WAITING_INPUTS
from hfrecipes.runs.writing import Json
from hfrecipes.serve.worker import Busy

Body = TypeVar("Body", bound=BaseModel)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        self.status, self.message, self.code, self.param = status, message, code, param

    @classmethod
    def of(cls, error: BaseException) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if isinstance(error, UserError):
            return cls(400, str(error), "context_length_exceeded" if str(error).startswith(TOO_LONG) else None)
        if isinstance(error, Busy):
            return cls(
                429, f"The queue is full, at {MAX_WAITING_INPUTS} inputs. Try again soon.", "rate_limit_exceeded"
            )
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail)
        if isinstance(error, ClientDisconnect):
            return cls(400, "The client has left.")
        return cls(500, "The model failed on this request. The server's log has the cause.")

    def as_json(self) -> Json:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


HANDLED = (Refusal, UserError, Busy, HTTPException, ClientDisconnect, Exception)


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
    too_large = Refusal(413, f"The body is past the limit of {MAX_BODY_BYTES:,} bytes. Send fewer inputs at a time.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
        return shape.model_validate_json(body)
    except TimeoutError:
        raise Refusal(408, f"The body did not arrive within {MAX_BODY_SECONDS} seconds.") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        said = "This server does not take it" if first["type"] == "extra_forbidden" else first["msg"]
        raise Refusal(400, f"{place or 'The body'}: {said}.", param=place or None) from None
