"""From a text's last states to its features, as a sentence-transformers model's files say."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import normalize

from streamcl.core.errors import InvalidValueError
from streamcl.networks.revisions import pinned

#: Each mode's flag in older files, in the order in which their features are joined.
_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid")


class Pooling(nn.Module):
    """With no description, the mean over the real tokens."""

    def __init__(self, description: dict[str, Any] | None) -> None:
        super().__init__()
        self.description = description or {"modes": ["mean"], "dense": [], "normalise": False}
        self.dense = nn.Sequential(
            *(
                nn.Sequential(nn.Linear(*layer["shape"]), getattr(nn, layer["activation"])())
                for layer in self.description["dense"]
            )
        )

    @property
    def is_mean(self) -> bool:
        """Whether `scaled` is all that follows the mean over the real tokens."""
        own = self.description
        return own["modes"] == ["mean"] and not (own["dense"] or own.get("skipped"))

    def download(self, name: str) -> None:
        for (linear, _), layer in zip(self.dense, self.description["dense"], strict=True):  # type: ignore[misc]
            if not (file := _file(name, f"{layer['path']}/model.safetensors")):
                raise InvalidValueError(f"it lacks {layer['path']}/model.safetensors")
            linear.load_state_dict({k.partition(".")[2]: v for k, v in load_file(file).items()})  # type: ignore[has-type]

    def forward(self, hidden: Tensor, real: Tensor) -> Tensor:
        if skipped := self.description.get("skipped"):
            real = real & (real.cumsum(1) > skipped)
        pooled = [_pooled(mode, hidden, real[..., None]) for mode in self.description["modes"]]
        return self.scaled(self.dense(torch.cat(pooled, 1)))

    def scaled(self, features: Tensor) -> Tensor:
        return normalize(features) if self.description["normalise"] else features


def describe_pooling(name: str) -> dict[str, Any] | None:
    """None for a model that is no sentence encoder."""
    if not (listing := _file(name, "modules.json")):
        return None
    found: dict[str, Any] = {"modes": ["mean"], "dense": [], "normalise": False}
    for module in json.loads(listing.read_bytes()):
        kind, path = module["type"].rpartition(".")[2], module["path"]
        if kind == "Pooling":
            config = _config(name, path)
            modes = config.get("pooling_mode") or [
                mode for mode, flag in _FLAGS.items() if config.get(f"pooling_mode_{flag}")
            ]
            found |= {} if config.get("include_prompt", True) else {"skipped": 0}
            found["modes"] = [modes] if isinstance(modes, str) else modes
            if not (modes and set(found["modes"]) <= _FLAGS.keys()):
                raise InvalidValueError(f"its pooling, {modes}, is none of: {', '.join(_FLAGS)}")
        elif kind == "Dense" and not found["normalise"]:
            config = _config(name, path)
            if (activation := config["activation_function"].rpartition(".")[2]) not in _ACTIVATIONS:
                raise InvalidValueError(f"its Dense module's {activation} is not supported")
            shape = config["in_features"], config["out_features"], config["bias"]
            found["dense"].append({"path": path, "shape": list(shape), "activation": activation})
        elif kind == "Normalize":
            found["normalise"] = True
        elif kind != "Transformer" or path:
            raise InvalidValueError(f"its module {kind} in {path or 'its folder'} is not supported")
    return found


def prepared(tokenizer: Any, name: str, pooling: dict[str, Any] | None) -> str:
    """As JSON, with a sentence encoder's own prompt and lower-casing built in."""
    from tokenizers import normalizers

    if pooling and not pinned(name):  # The pinned ones have neither.
        files = (
            _file(name, f)
            for f in ("sentence_bert_config.json", "config_sentence_transformers.json")
        )
        options = {k: v for file in files if file for k, v in json.loads(file.read_bytes()).items()}
        prompt = (options.get("prompts") or {}).get(options.get("default_prompt_name"))
        if prompt and "skipped" in pooling:
            pooling["skipped"] = len(tokenizer.encode(prompt)) - 1
        steps: list[Any] = [normalizers.Prepend(prompt)] if prompt else []
        steps += [normalizers.Lowercase()] if options.get("do_lower_case") else []
        if steps:
            tokenizer.normalizer = normalizers.Sequence(
                [*steps, *filter(None, [tokenizer.normalizer])]
            )
    return tokenizer.to_str()


def _pooled(mode: str, hidden: Tensor, real: Tensor) -> Tensor:
    if mode == "cls":
        return hidden[:, 0]
    if mode == "max":
        return hidden.where(real, -torch.inf).amax(1)
    if mode == "lasttoken":
        return (hidden * (real & (real.cumsum(1) == real.sum(1, keepdim=True)))).sum(1)
    weights = real * real.cumsum(1) if mode == "weightedmean" else real
    total = weights.sum(1)
    return (hidden * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _config(name: str, path: str) -> dict[str, Any]:
    if not (file := _file(name, f"{path}/config.json")):
        raise InvalidValueError(f"it lacks {path}/config.json, which its modules.json names")
    return json.loads(file.read_bytes())


def _file(name: str, path: str) -> Path | None:
    """None only where the model is known to lack it."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    if Path(name).is_dir():
        return Path(name, path) if Path(name, path).is_file() else None
    try:
        return Path(hf_hub_download(name, path, **pinned(name)))
    except RemoteEntryNotFoundError:
        return None
    except LocalEntryNotFoundError as error:
        # A mirror's 404 lacks the hub's own code, and the cache may have noted an earlier one.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status == 404 or try_to_load_from_cache(name, path, **pinned(name)):
            return None
        raise OSError(
            f"the hub is out of reach, and the cache does not say whether it has a {path}; load it "
            "once with a network, or give its folder"
        ) from error
