"""Rules tokens out of a batch of scores."""

import torch

# For tokens that the form needs and an earlier processor banned: possible, but no bargain for a beam.
_OVERRULED_SCORE = -20.0


def keep_allowed(scores: torch.Tensor, allowed: torch.Tensor) -> torch.Tensor:
    """Rule out the other tokens. Where every allowed token was banned already, the form wins."""
    kept = torch.where(allowed, scores, -torch.inf)
    stuck = ~(kept.amax(dim=1) > torch.finfo(kept.dtype).min)
    if stuck.any():
        kept[stuck] = torch.where(allowed[stuck], _OVERRULED_SCORE, -torch.inf).to(kept.dtype)
    return kept
