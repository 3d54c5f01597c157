"""How a model makes one vector of a text, as sentence-transformers' files describe it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hfrecipes.errors import UserError
from hfrecipes.modeling.fetching import explained, optional_file
from hfrecipes.modeling.spec import ModelSpec

# As `pooling_mode` names them, and as its older flags do.
_MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_FOLDER = "1_Pooling"
_JOIN_PENALTY = 0.3
"""At 0 each piece is exactly as close to the text's vector, and a large one gives their mean."""


@dataclass(frozen=True)
class Embedding:
    """A model without such files gets the mean of its tokens, at unit length."""

    modes: tuple[str, ...] = ("mean",)
    """Their vectors go end to end."""
    normalize: bool = True
    query_prompt: str = ""
    passage_prompt: str = ""
    include_prompt: bool = True
    lower_case: bool = False
    max_length: int | None = None

    def pool(self, states: Tensor, mask: Tensor) -> Tensor:
        """From (texts, tokens, width). `mask` has the tokens that count."""
        states, weights, rows = states.float(), mask[..., None].float(), range(len(states))
        places = torch.arange(1, mask.shape[1] + 1, device=mask.device)
        total, count, parts = (states * weights).sum(1), weights.sum(1).clamp(min=1e-9), []
        for mode in self.modes:
            if mode in ("cls", "lasttoken"):
                parts.append(states[rows, (mask if mode == "cls" else mask * places).argmax(1)])
            elif mode == "max":
                parts.append(states.masked_fill(weights == 0, -torch.inf).amax(1))
            elif mode == "weightedmean":
                rising = weights * places[:, None]
                parts.append((states * rising).sum(1) / rising.sum(1).clamp(min=1e-9))
            else:
                parts.append(total / (count if mode == "mean" else count.sqrt()))
        return functional.normalize(torch.cat(parts, 1)) if self.normalize else torch.cat(parts, 1)

    def join(self, pieces: Tensor) -> Tensor:
        """A text's vector, about equally close to each of its pieces' (generalized max pooling, Murray et al. 2014).

        Pieces that say the same thing share one voice, where in a mean they would drown the others.
        """
        if len(pieces) == 1:
            return pieces[0]
        with torch.autocast(pieces.device.type, enabled=False):
            units = functional.normalize(pieces)
            penalty = _JOIN_PENALTY * torch.eye(units.shape[1], device=units.device)
            joined = torch.linalg.solve(units.T @ units + penalty, units.sum(0))
        return functional.normalize(joined, dim=0) * pieces.norm(dim=1).mean()

    def write(self, folder: Path, width: int) -> None:
        """In the layout that every release of sentence-transformers reads."""
        paths = {"Transformer": "", "Pooling": _FOLDER} | ({"Normalize": "2_Normalize"} if self.normalize else {})
        flags = {f"pooling_mode_{flag}": mode in self.modes for mode, flag in _MODES.items()}
        prompts = {"query": self.query_prompt, "document": self.passage_prompt}
        files = {
            "modules.json": [
                {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
                for at, (kind, path) in enumerate(paths.items())
            ],
            f"{_FOLDER}/config.json": {
                "word_embedding_dimension": width,
                **flags,
                "include_prompt": self.include_prompt,
            },
            "sentence_bert_config.json": {"max_seq_length": self.max_length, "do_lower_case": self.lower_case},
            "config_sentence_transformers.json": {"prompts": prompts, "similarity_fn_name": "cosine"},
        }
        (folder / _FOLDER).mkdir(exist_ok=True)
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_embedding(spec: ModelSpec) -> Embedding:
    def read(name: str) -> Any:
        found = optional_file(str(spec.adapter or spec.location), name, spec.revision)
        found = found or optional_file(spec.location, name, spec.revision)
        with explained(spec.name):
            return json.loads(found.read_bytes()) if found else {}

    if not (modules := {each["type"].rpartition(".")[2]: each["path"] for each in read("modules.json")}):
        return Embedding()
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise UserError(
            f"{spec.name} has a {min(others)} module, which this recipe would lose. Choose a model that only pools, "
            "such as sentence-transformers/all-MiniLM-L6-v2."
        )
    if not (pooling := read(f"{modules.get('Pooling')}/config.json")):
        raise UserError(f"{spec.name} names a pooling module, and its config.json is missing. Get the model again.")
    named = pooling.get("pooling_mode") or [
        mode for mode, flag in _MODES.items() if pooling.get(f"pooling_mode_{flag}")
    ]
    own, settings = read("sentence_bert_config.json"), read("config_sentence_transformers.json")
    prompts = settings.get("prompts") or {}
    default = prompts.get(settings.get("default_prompt_name")) or ""
    return Embedding(
        modes=(named,) if isinstance(named, str) else tuple(named) or ("mean",),
        normalize="Normalize" in modules,
        query_prompt=prompts.get("query") or default,
        passage_prompt=next(filter(None, map(prompts.get, ("document", "passage", "corpus"))), default),
        include_prompt=pooling.get("include_prompt", True),
        lower_case=own.get("do_lower_case", False),
        max_length=own.get("max_seq_length") or min(spec.tokenizer.model_max_length, spec.positions or 2**20),
    )
