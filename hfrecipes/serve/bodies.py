"""What requests may hold. A field that the server would not honour is refused, and none is ever a path."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from hfrecipes.generate.options import GenerationOptions
from hfrecipes.limits import MAX_SERVED_NEW_TOKENS, MAX_SERVED_SAMPLES, MAX_WAITING_INPUTS

Few = Annotated[int, Field(ge=1, le=MAX_SERVED_SAMPLES)]
Tokens = Annotated[int, Field(ge=1, le=MAX_SERVED_NEW_TOKENS)]
Temperature = Annotated[float, Field(ge=0, le=100)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Zero = Annotated[float, Field(ge=0, le=0)]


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
    inputs: Annotated[list[str | dict[str, Any]], Field(max_length=MAX_WAITING_INPUTS)] = []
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
