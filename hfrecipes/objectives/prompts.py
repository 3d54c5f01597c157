"""Turns a source into the tokens that a model is prompted with, and says how its answer ends."""

from dataclasses import dataclass

from hfrecipes.models.spec import ModelSpec

_SEQ2SEQ = """\
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForSeq2SeqLM.from_pretrained(name)
inputs = tokenizer({source!r}, return_tensors="pt")
"""
_CAUSAL = _SEQ2SEQ.replace("Seq2SeqLM", "CausalLM")
_CHAT = (
    _CAUSAL.rpartition("inputs = ")[0]
    + """\
messages = [{{"role": "user", "content": {source!r}}}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
"""
)


@dataclass(frozen=True)
class Prompter:
    """Prompt and target are tokenized apart, so that training sees the very tokens that generation will."""

    spec: ModelSpec
    allow_chat: bool

    @property
    def chat(self) -> bool:
        return self.allow_chat and not self.spec.is_encoder_decoder and bool(self.spec.tokenizer.chat_template)

    def _plain(self, source: str) -> str:
        return source if self.spec.is_encoder_decoder or source.endswith("\n") else source + "\n"

    def prompt(self, source: str) -> list[int]:
        spec = self.spec
        if self.chat:  # The template writes its own start token.
            return spec.tokenize(self._render([source], add_generation_prompt=True))
        before, after = spec.wrapping
        return before + spec.tokenize(self._plain(source)) + (after if spec.is_encoder_decoder else [])

    def target(self, text: str) -> list[int]:
        """The answer's tokens, with the end token last."""
        before = self.spec.wrapping[0] if self.spec.is_encoder_decoder else []
        return [*before, *self.spec.tokenize(text), self.end_id()]

    def end_id(self) -> int:
        """Under a chat template, the token that closes the assistant's turn."""
        if self.chat:
            closing = self._render(["Question", "Answer"]).rpartition("Answer")[2]
            for token in self.spec.tokenize(closing):
                if token in self.spec.tokenizer.added_tokens_decoder and self.spec.tokenizer.decode(token).strip():
                    return token
        return self.spec.end_id

    def _render(self, turns: list[str], add_generation_prompt: bool = False) -> str:
        messages = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), turns, strict=False)]
        tokenizer = self.spec.tokenizer
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=add_generation_prompt))

    def setup_code(self, source: str) -> str:
        """Plain transformers code that leaves `model`, `tokenizer` and `inputs` ready for `source`."""
        if self.chat:
            return _CHAT.format(source=source)
        return (_SEQ2SEQ if self.spec.is_encoder_decoder else _CAUSAL).format(source=self._plain(source))

    def output_code(self, arguments: str = "") -> str:
        new = "0" if self.spec.is_encoder_decoder else '0, inputs["input_ids"].shape[1] :'
        return (
            f"output = model.generate(**inputs{arguments})\n"
            f"print(tokenizer.decode(output[{new}], skip_special_tokens=True))\n"
        )
