"""One request's inputs while the worker has them, as events in the server's loop."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from functools import partial

from fastapi import Request
from starlette.requests import ClientDisconnect

from hfrecipes.generate.batches import Generation
from hfrecipes.serve.guard import Refusal
from hfrecipes.serve.worker import Ticket, Worker

Event = tuple[int, str | list[Generation]]
"""A ticket's number, and a piece of its text or, last, its samples."""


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
        ticket.listener.on_text = partial(post, at) if pieces else None
        ticket.result.add_done_callback(partial(post, at))
    worker.submit(tickets)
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


async def answer(worker: Worker, tickets: Sequence[Ticket], request: Request) -> None:
    """Waits until every ticket has its result."""
    async with aclosing(events(worker, tickets, request, pieces=False)) as done:
        async for _ in done:
            pass
