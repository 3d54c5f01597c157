"""The routes."""

from functools import partial
from pathlib import Path

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hfrecipes.errors import UserError
from hfrecipes.generate.bulk import as_json
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.runs.writing import Json, to_json
from hfrecipes.serve.openai import complete, embed
from hfrecipes.serve.requests import Predict, Refusal, admit, answer, read_body, respond_to_error
from hfrecipes.serve.worker import Ticket, Worker


def build_app(worker: Worker, name: str, defaults: GenerationOptions, key: str | None) -> FastAPI:
    async def admitted(request: Request) -> None:
        admit(request, key)

    app = FastAPI(openapi_url=None)  # Its documentation pages load scripts from another host.
    for kind in (Refusal, UserError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, respond_to_error)
    guarded = APIRouter(dependencies=[Depends(admitted)])
    model = {"id": name, "object": "model", "created": _created(worker.generator.spec), "owned_by": "hfrecipes"}

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @guarded.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [model]}

    @guarded.get("/v1/models/{asked:path}")
    async def one_model(asked: str) -> Json:
        if asked != name:
            raise Refusal(404, f"This server has one model, '{name}'.", "model_not_found", "model")
        return model

    @guarded.post("/predict")
    async def predict(request: Request) -> Response:
        body = await read_body(request, Predict)
        options = body.options.over(defaults)
        tickets = [Ticket(row, options) for row in worker.generator.requests(body.inputs, options)]
        outputs = [as_json(each) for each in await answer(worker, tickets, request)]
        return Response(to_json({"outputs": outputs}), media_type="application/json")

    guarded.add_api_route("/v1/chat/completions", partial(complete, worker, name, defaults), methods=["POST"])
    guarded.add_api_route("/v1/embeddings", partial(embed, worker, name, defaults), methods=["POST"])
    app.include_router(guarded)
    return app


def _created(spec: ModelSpec) -> int:
    """When the model's files were written, by which a client tells it from another of its name. 0 for the Hub's."""
    return int(
        max((path.stat().st_mtime for path in Path(spec.adapter or spec.location).glob("*config.json")), default=0)
    )
