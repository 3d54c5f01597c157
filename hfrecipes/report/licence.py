"""Finds the base model's licence, which a model tuned from it inherits."""

from pathlib import Path

import yaml
from huggingface_hub import ModelCard

from hfrecipes.errors import UserError
from hfrecipes.modeling.fetching import explained, fetch_file
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.runs.writing import Json


def base_licence(spec: ModelSpec) -> Json:
    """Its card's `license` fields. Nothing, if the card cannot be had."""
    try:
        data = ModelCard(_card_file(spec).read_text(encoding="utf-8"), ignore_metadata_errors=True).data.to_dict()
    except (UserError, OSError, ValueError, yaml.YAMLError):
        return {}
    fields = {
        name: data[name] for name in ("license", "license_name", "license_link") if isinstance(data.get(name), str)
    }
    if spec.hub_id and not fields.get("license_link", "https:").startswith("https:"):  # A file of the base's own.
        folder = f"https://huggingface.co/{spec.hub_id}/blob/{spec.revision or 'main'}"
        fields["license_link"] = f"{folder}/{fields['license_link']}"
    return fields


def _card_file(spec: ModelSpec) -> Path:
    if not spec.hub_id:
        return Path(spec.location) / "README.md"
    with explained(spec.name):
        return fetch_file(spec.hub_id, "README.md", spec.revision)
