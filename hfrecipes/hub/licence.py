"""Finds the base model's licence, which a model tuned from it inherits."""

from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

from hfrecipes.models.spec import ModelSpec


def base_licence(spec: ModelSpec) -> dict[str, Any]:
    """Its card's `license` fields. Nothing, if the card cannot be had."""
    try:
        card = Path(_hub_card(spec.hub_id)) if spec.hub_id else Path(spec.location) / "README.md"
        data = ModelCard(card.read_text(encoding="utf-8"), ignore_metadata_errors=True).data.to_dict()
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    fields = {
        name: data[name] for name in ("license", "license_name", "license_link") if isinstance(data.get(name), str)
    }
    if spec.hub_id and not fields.get("license_link", "https:").startswith("https:"):  # A file of the base's own.
        fields["license_link"] = f"https://huggingface.co/{spec.hub_id}/blob/main/{fields['license_link']}"
    return fields


def _hub_card(repo: str) -> str:
    if isinstance(cached := try_to_load_from_cache(repo, "README.md"), str):
        return cached
    try:
        get_hf_file_metadata(hf_hub_url(repo, "README.md"), timeout=5)  # Unlike a download, this does not retry.
        return str(hf_hub_download(repo, "README.md"))
    except Exception as error:  # The errors of the Hub and of its HTTP library have no base in common.
        raise OSError(error) from error
