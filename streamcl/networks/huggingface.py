"""Image and text models from the Hugging Face hub, or from a folder in its layout."""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from streamcl.core.errors import InvalidValueError
from streamcl.networks.pooling import Pooling, describe_pooling
from streamcl.networks.text import TextEncoder


class ImageEncoder(nn.Module):
    """Gives a transformers model the interface of a timm model without a classifier."""

    def __init__(self, model: nn.Module, pretrained_cfg: dict[str, Any]) -> None:
        super().__init__()
        self.model = model.train()
        self.pretrained_cfg = pretrained_cfg
        resizable = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizable else {}

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        staged, numbered = (
            r"^model\..*?\.(\d+)\.(?:layers|blocks)\.(\d+)\.",
            r"^model\..*?\.(\d+)\.",
        )
        return {"stem": r"^model\.embed", "blocks": [(staged, None), (numbered, None)]}

    def forward(self, images: Tensor) -> Tensor:
        """A convolutional map, the class token or, where there is none, the mean token."""
        hidden = self.model(pixel_values=images, **self.options).last_hidden_state
        if hidden.ndim == 4:
            return hidden
        embeddings = getattr(self.model, "embeddings", None)
        has_class_token = getattr(embeddings, "cls_token", None) is not None
        return hidden[:, 0] if has_class_token else hidden.mean(1)


def describe(name: str) -> dict[str, Any]:
    """All but the weights, as plain data, so that a checkpoint opens without the hub."""
    with transformers_for(name) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if not hasattr(config, "num_channels"):
            return _describe_text_model(transformers, name, config)
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    normalises = getattr(processor, "do_normalize", False)
    return {
        "config": config.to_json_string(use_diff=False),
        "mean": list(processor.image_mean) if normalises else [0.0],
        "std": list(processor.image_std) if normalises else [1.0],
    }


def _describe_text_model(transformers: Any, name: str, config: Any) -> dict[str, Any]:
    if not hasattr(config, "vocab_size"):
        raise InvalidValueError(
            f"a {config.model_type} model takes neither images alone nor text alone"
        )
    tokenizer = fast_tokenizer(transformers, name, config)
    positions = getattr(config, "max_position_embeddings", None) or tokenizer.model_max_length
    return {
        "config": config.to_json_string(use_diff=False),
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "most_tokens": min(positions, tokenizer.model_max_length),
        "pooling": describe_pooling(name),
    }


def build(name: str, description: dict[str, Any], download: bool) -> nn.Module:
    with transformers_for(name) as transformers:
        config = transformers.AutoConfig.for_model(**json.loads(description["config"]))
        model = load_model(transformers.AutoModel, name, config, torch.float32, download)
        pooling = Pooling(description.get("pooling"))
        if download:
            pooling.download(name)
    # A ViT's pooler is a layer that classification checkpoints leave untrained.
    if isinstance(getattr(getattr(model, "pooler", None), "dense", None), nn.Linear):
        model.pooler = None
    if "tokenizer" in description:
        return TextEncoder(model, pooling)
    return ImageEncoder(model, {"mean": description["mean"], "std": description["std"]})


def fast_tokenizer(transformers: Any, name: str, config: Any) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Where its files are missing, transformers makes up a tokenizer of the special tokens.
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InvalidValueError(f"this {config.model_type} model has no tokenizer.json")
    return tokenizer


def load_model(auto: Any, name: str, config: Any, dtype: torch.dtype, download: bool) -> Any:
    options = {"dtype": dtype, "trust_remote_code": False}
    if not download:
        return auto.from_config(config, **options)
    # Kernels from the hub have no price, and a loaded checkpoint would not have them.
    return auto.from_pretrained(name, config=config, use_kernels=False, **options)


@contextmanager
def transformers_for(name: str) -> Iterator[Any]:
    import transformers

    verbosity = transformers.logging.get_verbosity()
    # It would warn of every classifier weight that an encoder leaves out.
    transformers.logging.set_verbosity_error()
    try:
        yield transformers
    except (OSError, ValueError) as error:
        raise InvalidValueError(f"cannot load hf:{name}: {error}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
