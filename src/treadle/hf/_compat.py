"""What Transformers has no documented way to ask for."""

from collections.abc import Mapping
from typing import Any

import torch


def names_on_the_hub(model: Any, weights: Mapping[str, Any]) -> dict[str, str] | None:
    """By the name that `save_pretrained` would give it, each weight's name in the model.

    None if it would do more than rename them, such as splitting fused experts.
    """
    stand_ins = {name: torch.empty(each.shape, device="meta") for name, each in weights.items()}
    names = {id(each): name for name, each in stand_ins.items()}
    try:
        from transformers.core_model_loading import revert_weight_conversion

        saved = revert_weight_conversion(model, dict(stand_ins))
    except Exception:  # A conversion may need the values. The model's own names load too.
        return None
    if sorted(map(id, saved.values())) != sorted(names):
        return None
    return {name: names[id(each)] for name, each in saved.items()}
