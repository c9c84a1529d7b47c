"""Writing a model for use without streamcl, as docs/reference/formats.md describes."""

import copy
import json
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from streamcl.core.devices import CPU
from streamcl.core.errors import InvalidValueError, check_choice
from streamcl.core.files import filling
from streamcl.core.host import ExactArithmetic, default_torch_modes
from streamcl.engine.loop import Engine
from streamcl.learner.build import build
from streamcl.learner.checkpoint import from_bytes, to_bytes
from streamcl.learner.onnx import write_onnx
from streamcl.learner.state import LearnerState
from streamcl.networks.heads import LOGIT_SCALE
from streamcl.networks.low_rank import AdaptedLinear, HalvedLinear
from streamcl.samples.prompts import parts_of

FORMAT_VERSION = 2
FORMATS = ("peft", "merged", "onnx")
#: Singular values below this share of the largest are the rounding of the merges.
_RANK_TOLERANCE = 1e-6


@default_torch_modes()
@torch.no_grad()
def export(state: LearnerState, folder: Path, kind: str | None) -> None:
    engine, backbone, name = state.engine, state.backbone, state.config.backbone
    has_adapters = "adapter" in state.config.method.replaceable
    able = [form for form in state.target.exports if has_adapters or form == "onnx"]
    check_choice("export format", kind := able[0] if kind is None else kind, FORMATS)
    if kind not in state.target.exports:
        raise InvalidValueError(f"{state.target.subject} exports as {' or '.join(able)}")
    if kind not in able:
        recipe = state.config.recipe
        raise InvalidValueError(
            f'only adapter methods export as {kind}, and this is {recipe}; give format="onnx"'
        )
    if not (engine and engine.byte_budget.labels):
        raise InvalidValueError("the learner has learned nothing yet")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is not an empty folder; export to a new one")
    with filling(folder) as scratch, ExactArithmetic(state.device()):
        if kind == "onnx":
            write_onnx(_portable(state, engine), scratch / "model.onnx")
            _write_json(engine.target.classes(engine.labels), scratch / "labels.json")
        else:
            _write_adapted(state, engine, kind, scratch)
        card: dict[str, Any] = {"format_version": FORMAT_VERSION, "format": kind, "backbone": name}
        card |= engine.target.card(
            engine.labels, LOGIT_SCALE * engine.schedule.predictor(None).logit_scale
        )
        if prior := engine.schedule.prior:
            card["logit_offsets"] = prior.offsets[: len(engine.labels)].tolist()
        if pooling := (backbone.description or {}).get("pooling"):
            card["pooling"] = pooling
        _write_json(card | engine.weights.serving_network.inputs.card(), scratch / "streamcl.json")
        if backbone.reader:
            backbone.reader.save(scratch)


def _portable(state: LearnerState, engine: Engine) -> Engine:
    """A twin on the CPU and in fp32. Tracing then cannot disturb the learner either."""
    config, module = state.config, copy.deepcopy(state.backbone.module)
    config = replace(config, settings=replace(config.settings, precision="fp32"))
    with warnings.catch_warnings(action="ignore"), torch.enable_grad():
        twin = build(config, replace(state.backbone, module=module), engine.inputs.shape[:2], CPU)
    twin.load_state_dict(from_bytes(to_bytes(engine.state_dict())))
    for layer in twin.weights.serving_network.modules():
        if isinstance(
            layer, HalvedLinear
        ):  # A model may cast its activations to its weights' type.
            layer.float()
    return twin


def _write_adapted(state: LearnerState, engine: Engine, kind: str, folder: Path) -> None:
    network, from_transformers = engine.weights.serving_network, bool(state.backbone.description)
    # The user will load the transformers model itself, and not our wrapper around it.
    model = network.backbone.get_submodule("model" if from_transformers else "")
    if kind == "peft":
        _write_peft(model, state.config.backbone, folder)
    else:
        _write_merged(model, from_transformers, folder)
    if state.target.generative:
        writer, reader = parts_of(state.backbone)
        writer.greedy(reader.answer_tokens).save_pretrained(folder)
    else:
        head = {"weight": engine.parts.readout.head_rows(network.head)}
        if from_transformers:  # A sentence encoder's Dense layers lie outside its model.
            head |= {
                k: v for k, v in network.backbone.state_dict().items() if k.startswith("pooling.")
            }
        _save(head, folder / "head.safetensors")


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
        "fan_in_fan_out": any(layer.transposed for layer in _adapted_layers(model).values()),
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
    for part in model.modules():
        if isinstance(part, HalvedLinear):
            part.float()
    for layer in _adapted_layers(model).values():
        layer.weight += torch.mm(*layer.adapter.factors())
        del layer.adapter
        if layer.transposed:
            layer.weight = nn.Parameter(layer.weight.T.contiguous())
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


def _write_json(data: object, path: Path) -> None:
    path.write_text(json.dumps(data, indent=2) + "\n")
