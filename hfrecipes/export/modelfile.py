"""Ollama's Modelfile. Ollama reads Go's templates, so one is made from what the model's own template prints."""

import json
import re

from jinja2 import TemplateError
from transformers import GenerationConfig

from hfrecipes.export.gguf_vocabulary import adds_start
from hfrecipes.export.llama_cpp import FILE
from hfrecipes.generate.decoding import end_ids
from hfrecipes.generate.fast.stepper import completed
from hfrecipes.modeling.conversation import chat_format
from hfrecipes.modeling.spec import ModelSpec

_MARK = "Turn0text"
_TEMPLATE = (
    "{{ if .System }}%s{{ .System }}%s{{ else }}%s{{ end }}"
    "{{ range $at, $turn := .Messages }}"
    '{{ if eq .Role "user" }}{{ .Content }}{{ if eq (len (slice $.Messages $at)) 1 }}%s{{ else }}%s{{ end }}'
    '{{ else if eq .Role "assistant" }}{{ .Content }}%s{{ end }}'
    "{{ end }}"
)


def modelfile(spec: ModelSpec, generation: GenerationConfig, *, chat: bool) -> str:
    """Ollama's own defaults sample, and penalise repeats."""
    config = completed(generation, generation)
    parameters = {"temperature": 0, "repeat_penalty": 1, "num_predict": config.max_new_tokens}
    if config.do_sample:
        parameters |= {"temperature": config.temperature, "top_k": config.top_k, "top_p": config.top_p}
    lines = [f"FROM ./{FILE}", f'TEMPLATE """{_go_template(spec) if chat else "{{ .Prompt }}"}"""']
    lines += [f'PARAMETER stop "{spec.spell([token])}"' for token in end_ids(config)]
    return "".join(f"{line}\n" for line in lines + [f"PARAMETER {name} {value}" for name, value in parameters.items()])


def _go_template(spec: ModelSpec) -> str:
    def around(*roles: str) -> list[str]:
        text = chat_format(spec).prompt_text([{"role": role, "content": _MARK} for role in roles])
        return re.split(_MARK, text.removeprefix(spec.tokenizer.bos_token) if adds_start(spec, chat=True) else text)

    opening, before_reply, after_reply, last = around("user", "assistant", "user")
    try:
        before_system, after_system, _ = around("system", "user")
    except (TemplateError, ValueError):  # It has no place for one, so it opens the first question.
        before_system, after_system = opening, "\n\n"
    pieces = before_system, after_system, opening, last, before_reply, after_reply
    return _TEMPLATE % tuple(f"{{{{ {json.dumps(piece, ensure_ascii=False)} }}}}" for piece in pieces)
