"""Keeps the training data's own words out of a model that is pushed or exported.

A task keeps what it has learned of the rows in the model's config. `model/config.json` gets only the part that may
ship. The whole stays beside `model/`, and is read back whenever that model is opened.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from hfrecipes.data.records import counted, listing
from hfrecipes.errors import UserError
from hfrecipes.language.facts import Wording
from hfrecipes.language.lexicon import is_ordinary_phrase, unusual_words
from hfrecipes.language.schemas import parts_of
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import Json, write_atomically

TRAINING_VALUES = "training_values.json"


def _public_wording(stored: str) -> str:
    return json.dumps(Wording.from_json(json.loads(stored)).without_values().as_json(), ensure_ascii=False)


def _public_extraction(stored: str) -> str:
    """A few names or addresses that repeat look just like choices, so inferred ones ship only as ordinary words."""
    extraction = json.loads(stored)
    if extraction.get("schema_file"):
        extraction["schema_file"] = "<a file>"
    else:
        for path, part in parts_of(extraction["schema"]):
            if not all(map(is_ordinary_phrase, part.get("enum", ()))):
                del part["enum"]
                extraction.setdefault("withheld", []).append(path)
    return json.dumps(extraction, ensure_ascii=False)


_PUBLIC_PART: dict[str, Callable[[Any], Any]] = {
    "wording": _public_wording,
    "extraction": _public_extraction,
    "tunes": lambda patterns: {},
}
"""By the config's key. A model that another recipe trains further still has these keys."""


def public_config(config: Json) -> Json:
    return config | {key: public(config[key]) for key, public in _PUBLIC_PART.items() if config.get(key)}


def set_values_aside(config: Json, model: Path) -> Json:
    """Writes the config's training values beside the model's folder, and returns the rest."""
    public = public_config(config)
    if values := {key: config[key] for key in _PUBLIC_PART if config.get(key) != public.get(key)}:
        write_atomically(model.parent / TRAINING_VALUES, json.dumps(values, ensure_ascii=False) + "\n")
    return public


def values_beside(model: Path) -> Json:
    return RunFolder(model.resolve().parent).read_optional(TRAINING_VALUES) if model.is_dir() else {}


def shipped_config(path: Path) -> bytes:
    """The content of a `config.json` that may leave the run. A stored run may have training values in its own."""
    content = path.read_bytes()
    config = json.loads(content)
    public = public_config(config)
    return content if public == config else (json.dumps(public, indent=2, ensure_ascii=False) + "\n").encode()


def make_public(run: RunFolder, export: Path) -> None:
    """Takes the training values out of an export that has just been written, or refuses it."""
    check_vocabulary(run)
    for path in export.rglob("config.json"):
        path.write_bytes(shipped_config(path))


def check_vocabulary(run: RunFolder) -> None:
    """Words cannot be taken out of a vocabulary once a model has learned it."""
    config = json.loads((run.model / "config.json").read_bytes())
    if not config.get("vocabulary_from_corpus") or not (run.model / "tokenizer.json").is_file():
        return
    record = run.read_record()
    if record.data.kind == "sample" and "model.vocabulary" in record.settings:  # It was learned from our own text.
        return
    tokenizer = Tokenizer.from_file(str(run.model / "tokenizer.json"))
    tokens = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
    if words := unusual_words(tokens):
        raise UserError(
            f"The vocabulary of {run.model} spells {counted(len(words), 'word')} of its training text that may be "
            f"private: {listing(words, 8)}. Train it again with model.vocabulary=bpe, which learns no such word. "
            f"If the text is public, upload the folder as it is: hf upload OWNER/NAME {run.model}"
        )


def shipped_values(config: Json) -> list[str]:
    """A sentence on each thing in a public config that comes from the training rows."""
    lines = []
    labels = [str(label) for label in (config.get("id2label") or {}).values()]
    if any(not label.startswith("LABEL_") for label in labels):
        lines.append(f"Labels: {', '.join(labels)}")
    if "wording" in config:
        lines.append(f"Columns: {', '.join(column['name'] for column in json.loads(config['wording'])['columns'])}")
    if "extraction" in config:
        extraction = json.loads(config["extraction"])
        parts = [(path, part) for path, part in parts_of(extraction["schema"]) if path]
        lines.append(f"Fields: {', '.join(dict.fromkeys(path for path, _ in parts))}")
        lines += [f"Choices of {path}: {', '.join(map(str, part['enum']))}" for path, part in parts if "enum" in part]
        if withheld := extraction.get("withheld"):
            lines.append(f"No choices of {', '.join(withheld)}, which may be names. Those in objective.schema do go.")
    if config.get("vocabulary_from_corpus"):
        lines.append("A vocabulary that was learned from the training text")
    return lines
