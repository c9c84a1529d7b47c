"""Writing an adapted model for use without streamcl, as docs/reference/formats.md describes."""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from streamcl.core.errors import InvalidValueError, check_choice
from streamcl.core.host import ExactFloat32, own_modes
from streamcl.engine.loop import Engine
from streamcl.learner.built import Built
from streamcl.networks.catalog import Backbone
from streamcl.networks.heads import LOGIT_SCALE
from streamcl.networks.low_rank import AdaptedLinear
from streamcl.networks.writing.tokens import PromptReader
from streamcl.recipes.registry import RECIPES

FORMAT_VERSION = 1
FORMATS = ("peft", "merged")
#: Singular values below this share of the largest are the rounding of the merges.
_RANK_TOLERANCE = 1e-6


@own_modes()
@torch.no_grad()
def export(built: Built, folder: Path, kind: str) -> None:
    engine, backbone, name = built.engine, built.backbone, built.blueprint.backbone
    if "adapter" not in RECIPES[recipe := built.blueprint.recipe].replaceable:
        raise InvalidValueError(f"only adapter methods export, and this is {recipe}")
    if not (engine and engine.space.labels):
        raise InvalidValueError("the learner has learned nothing yet")
    check_choice("export format", kind, FORMATS)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is not an empty folder; export to a new one")
    network = engine.weights.predictor
    # The user will load the transformers model itself, and not our wrapper around it.
    model = network.backbone.get_submodule("model" if backbone.description else "")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as parent, ExactFloat32(built.device):
        scratch = Path(parent) / "export"
        scratch.mkdir()
        if kind == "peft":
            _write_peft(model, name, scratch)
        else:
            _write_merged(model, bool(backbone.description), scratch)
        if not built.target.writes:
            rows = engine.parts.readout.head_rows(network.head)
            _save({"weight": rows}, scratch / "head.safetensors")
        _write_json(_card(engine, backbone, name, kind), scratch / "streamcl.json")
        if backbone.reader:
            backbone.reader.tokenizer.save(str(scratch / "tokenizer.json"))
        scratch.replace(folder)


def _card(engine: Engine, backbone: Backbone, name: str | None, kind: str) -> dict[str, Any]:
    shape, (mean, std) = engine.inputs.shape, backbone.normalisation
    if isinstance(reader := backbone.reader, PromptReader):
        limits = {"max_tokens": reader.max_tokens, "answer_tokens": reader.answer_tokens}
        return {
            "format_version": FORMAT_VERSION,
            "format": kind,
            "backbone": name,
            "target": "text",
        } | limits
    image = {"image_size": shape[:2], "channels": shape.channels, "mean": mean, "std": std}
    return {
        "format_version": FORMAT_VERSION,
        "format": kind,
        "backbone": name,
        "labels": engine.space.labels.labels,
        "logit_scale": LOGIT_SCALE,
        **({"max_tokens": shape.height} if backbone.reader else image),
    }


def _write_peft(model: Any, name: str | None, folder: Path) -> None:
    factors = {path: _whole_update(layer) for path, layer in _adapted_layers(model).items()}
    rank = max(len(down) for _, down in factors.values())
    tensors = {}
    for path, (up, down) in factors.items():
        missing = rank - len(down)
        tensors[f"base_model.model.{path}.lora_A.weight"] = nn.functional.pad(
            down, (0, 0, 0, missing)
        )
        tensors[f"base_model.model.{path}.lora_B.weight"] = nn.functional.pad(up, (0, missing))
    _save(tensors, folder / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": name.partition(":")[2] if name else None,
        "target_modules": list(factors),
        "r": rank,
        "lora_alpha": rank,  # The scale is already in the factors.
        "inference_mode": True,
    }
    if hasattr(model, "generation_config") and hasattr(model, "generate"):
        config["task_type"] = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    _write_json(config, folder / "adapter_config.json")


def _whole_update(layer: AdaptedLinear) -> tuple[Tensor, Tensor]:
    """Two factors of all that was learned, with what boundaries merged into the weight."""
    up, down = layer.adapter.factors()
    merged = getattr(layer.adapter, "merged", None)
    if merged is None or not merged.any():
        return up, down
    left, values, right = torch.linalg.svd((merged + up @ down).double(), full_matrices=False)
    kept = values > _RANK_TOLERANCE * values[0]
    return (left[:, kept] * values[kept]).float(), right[kept].float()


def _write_merged(model: Any, from_transformers: bool, folder: Path) -> None:
    model = copy.deepcopy(model).cpu()
    for layer in _adapted_layers(model).values():
        layer.weight += torch.mm(*layer.adapter.factors())
        del layer.adapter
    if from_transformers:
        model.save_pretrained(folder)
    else:
        _save(model.state_dict(), folder / "model.safetensors")


def _adapted_layers(model: nn.Module) -> dict[str, AdaptedLinear]:
    layers = model.named_modules()
    return {path: layer for path, layer in layers if isinstance(layer, AdaptedLinear)}


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    plain = torch.contiguous_format
    save_file({k: t.to("cpu", memory_format=plain, copy=True) for k, t in tensors.items()}, path)


def _write_json(data: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(data, indent=2) + "\n")
