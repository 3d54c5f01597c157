"""The routes."""

import time

from fastapi import FastAPI, Request, Response

from hfrecipes.generate.bulk import as_json
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.runs.writing import Json, to_json
from hfrecipes.serve.openai import complete, embed
from hfrecipes.serve.requests import (
    HANDLED,
    ChatRequest,
    EmbeddingRequest,
    Predict,
    Refusal,
    admit,
    answer,
    read_body,
    respond_to_error,
)
from hfrecipes.serve.worker import Ticket, Worker


def build_app(worker: Worker, name: str, defaults: GenerationOptions, key: str | None) -> FastAPI:
    # FastAPI's own documentation pages load scripts from another host.
    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(HANDLED, respond_to_error))
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "hfrecipes"}

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/v1/models")
    async def models(request: Request) -> Json:
        admit(request, key)
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{asked:path}")
    async def one_model(asked: str, request: Request) -> Json:
        admit(request, key)
        if asked != name:
            raise Refusal(404, f"This server has one model, '{name}'.", "model_not_found", "model")
        return model

    @app.post("/predict")
    async def predict(request: Request) -> Response:
        admit(request, key)
        body = await read_body(request, Predict)
        options = body.options.over(defaults)
        tickets = [Ticket(row, options) for row in worker.generator.requests(body.inputs, options)]
        await answer(worker, tickets, request)
        outputs = [as_json(each) for ticket in tickets for each in ticket.result.result()]
        return Response(to_json({"outputs": outputs}), media_type="application/json")

    @app.post("/v1/chat/completions")
    async def completions(request: Request) -> Response:
        admit(request, key)
        return await complete(worker, name, defaults, await read_body(request, ChatRequest), request)

    @app.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        admit(request, key)
        return await embed(worker, name, defaults, await read_body(request, EmbeddingRequest), request)

    return app
