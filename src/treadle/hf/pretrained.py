"""What a folder for `from_pretrained` holds, worked out while the model is at hand."""

import contextlib
import json
import re
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from treadle.hf import _compat
from treadle.hf.models import base_of
from treadle.storage.fs import files
from treadle.storage.rundir.exporting import FolderPlan, packed
from treadle.torch.model import inside_wrappers

# Arguments of `from_pretrained` that a config or a tokenizer may have kept.
_PRIVATE = (
    "token",
    "use_auth_token",
    "hf_token",
    "proxies",
    "cache_dir",
    "local_files_only",
    "is_local",
)
_CHANGES_BASE = re.compile("pissa|olora|corda|loftq|lora_ga", re.IGNORECASE)
_PEFT_PREFIX = "base_model.model."


class FolderPlanner:
    """It looks at the model for each checkpoint, since a script may change a config at any time."""

    def __init__(self, model: nn.Module, tokenizer: Any) -> None:
        self._model, self._tokenizer = inside_wrappers(model), tokenizer
        self._tokenizer_files: tuple[str, dict[str, Any]] | None = None
        self._first_vocabulary = _first_vocabulary(base_of(model)) if _adapters(model) else None

    def plan(self, weights: Mapping[str, Any]) -> FolderPlan:
        """`weights` are the checkpoint's. What cannot be exported must still train and save."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return self._plan({k: v for k, v in weights.items() if torch.is_tensor(v)})
        except Exception as error:
            return FolderPlan(problem=f"describing it failed ({type(error).__name__}: {error})")

    def _plan(self, weights: Mapping[str, Any]) -> FolderPlan:
        model, base, plan = self._model, base_of(self._model), FolderPlan()
        own = {"architectures": [_class_of(base).__name__], "dtype": str(base.dtype).split(".")[1]}
        configs = {"config.json": json.loads(base.config.to_json_string()) | own}
        if base.can_generate():
            text = base.generation_config.to_json_string(keys_to_pop=["compile_config"])
            configs["generation_config.json"] = json.loads(text)
        plan.weights["model.safetensors"] = _base_weights(model, weights)
        for place, name in enumerate(_adapters(model)):
            folder = f"{name}/" if place else ""
            resized = self._first_vocabulary not in (None, getattr(base.config, "vocab_size", None))
            adapter = _adapter_weights(model, name, weights, with_embeddings=resized)
            if adapter is None:
                return FolderPlan(problem=f"PEFT computes what it saves of the adapter {name!r}")
            plan.weights[f"{folder}adapter_model.safetensors"] = adapter
            adapter_config = configs[f"{folder}adapter_config.json"] = _adapter_config(model, name)
            if _CHANGES_BASE.match(str(adapter_config.get("init_lora_weights"))):
                # Loading makes that change again, and so needs the base as it was before.
                plan.weights.pop("model.safetensors", None)
                configs.pop("config.json", None)
        plan.files = {name: packed(_public(config)) for name, config in configs.items()}
        plan.files = self._files_of_tokenizer() | plan.files
        return plan

    def _files_of_tokenizer(self) -> dict[str, Any]:
        """Saving a large one takes a second, so that is done again only if it has changed."""
        if (tokenizer := self._tokenizer) is None:
            return {}
        # Its text has its size, its sides, its longest length and its special tokens.
        mark = repr([tokenizer, getattr(tokenizer, "chat_template", None)])
        if self._tokenizer_files is None or self._tokenizer_files[0] != mark:
            with files.scratch_folder() as folder:
                tokenizer.save_pretrained(folder)
                found = {
                    file.relative_to(folder).as_posix(): file.read_bytes()
                    for file in sorted(folder.rglob("*"))
                    if file.is_file() and file.suffix != ".py"
                }
            found |= {k: _public(json.loads(v)) for k, v in found.items() if "config.json" in k}
            self._tokenizer_files = mark, {name: packed(each) for name, each in found.items()}
        return self._tokenizer_files[1]


def _public(config: Mapping[str, Any]) -> bytes:
    """As JSON, the same at every launch though PEFT keeps sets."""
    kept = {name: value for name, value in config.items() if name not in _PRIVATE}
    return json.dumps(kept, indent=2, default=sorted).encode() + b"\n"


def _class_of(base: Any) -> type:
    """FSDP gives a model a class of its own."""
    return next(kind for kind in type(base).__mro__ if not kind.__name__.startswith("FSDP"))


def _base_weights(model: nn.Module, weights: Mapping[str, Any]) -> dict[str, str]:
    """By its name in the file, each weight's name in the checkpoint. Adapters are left out."""
    names = {own: key for key in weights if (own := _name_in_base(model, key)) is not None}
    for tied, source in base_of(model).get_expanded_tied_weights_keys(all_submodels=True).items():
        if {tied, source} <= names.keys() and weights[names[tied]] is weights[names[source]]:
            del names[tied]
    # Other programs, and older releases of Transformers, know only the Hub's names.
    hubs = _compat.names_on_the_hub(base_of(model), {k: weights[v] for k, v in names.items()})
    return names if hubs is None else {name: names[own] for name, own in hubs.items()}


def _name_in_base(model: nn.Module, key: str) -> str | None:
    """Follow the key, leaving out the way from a wrapper to what it wraps. None if it turns off."""
    module: Any = model
    kept, target = [], base_of(model)
    for part in key.split("."):
        module = inside_wrappers(module) if isinstance(module, nn.Module) else module
        if target is None or module is target:
            target = _wrapped_by_peft(module)
        module = getattr(module, part, None)
        if target is None:
            kept.append(part)
        elif not (isinstance(module, nn.Module) and target in module.modules()):
            return None
    return ".".join(kept)


def _wrapped_by_peft(module: Any) -> Any:
    if "peft" not in sys.modules:
        return None
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    if isinstance(module, AuxiliaryTrainingWrapper):
        return module.original_module
    inner = module.get_base_layer() if isinstance(module, BaseTunerLayer) else None
    return None if inner is module else inner


def _adapters(model: Any) -> list[str]:
    """Their names, with an active one first. A model whose adapter was merged has none."""
    model = inside_wrappers(model)
    if model is base_of(model) and all(_wrapped_by_peft(m) is None for m in model.modules()):
        return []
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    return list(dict.fromkeys([*active, *model.peft_config]))


def _adapter_weights(
    model: Any, adapter: str, weights: Mapping[str, Any], *, with_embeddings: bool
) -> dict[str, str] | None:
    """By its name in PEFT's file, each weight's name in the checkpoint, unless one has none."""
    import peft

    # PEFT would gather sharded weights, so it picks among stand-ins.
    stand_ins = {name: torch.empty(each.shape, device="meta") for name, each in weights.items()}
    names = {id(each): name for name, each in stand_ins.items()}
    picked = peft.get_peft_model_state_dict(
        model, stand_ins, adapter, save_embedding_layers=with_embeddings
    )
    prefix = _PEFT_PREFIX if model is base_of(model) else ""
    found = {prefix + key: names.get(id(each), "") for key, each in picked.items()}
    # PEFT reads DoRA's vectors under either name, and Transformers only under the longer.
    found = {re.sub("(lora_magnitude_vector)$", r"\1.weight", k): v for k, v in found.items()}
    # A prompt that no network computes is saved as it is.
    prompt = [name for name in weights if name.startswith(f"prompt_encoder.{adapter}.")]
    if "prompt_embeddings" in found and len(prompt) == 1:
        same_shape = picked["prompt_embeddings"].shape == weights[prompt[0]].shape
        found["prompt_embeddings"] = prompt[0] if same_shape else ""
    return found if all(found.values()) else None


def _adapter_config(model: Any, adapter: str) -> dict[str, Any]:
    config: dict[str, Any] = model.peft_config[adapter].to_dict() | {"inference_mode": True}
    if config["task_type"] is None:
        kind = _class_of(base_of(model))
        config["auto_mapping"] = {
            "base_model_class": kind.__name__,
            "parent_library": kind.__module__,
        }
    return config


def _first_vocabulary(base: Any) -> int | None:
    """The size with which the model was loaded. Rows added since belong with an adapter."""
    with contextlib.suppress(OSError, ValueError):
        if base.name_or_path:
            stored, _ = base.config.get_config_dict(base.name_or_path, local_files_only=True)
            size: int | None = stored.get("vocab_size")
            return size
    return None
