"""Image and text models from the Hugging Face hub, or from a folder in its layout."""

import inspect
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from streamcl.core.errors import InvalidValueError
from streamcl.networks.int8.encoders import Dino, can_quantise, is_quantising
from streamcl.networks.pooling import Pooling, describe_pooling, prepared
from streamcl.networks.revisions import pinned
from streamcl.networks.text import TextEncoder

USUAL_SIDE = 224
#: Weights that a file may lack, since they are dropped or never used.
_OPTIONAL = re.compile(r"(^|\.)(pooler\.|mask_token$)")


class ImageEncoder(nn.Module):
    """Gives a transformers model the interface of a timm model without a classifier."""

    def __init__(self, model: Any, pretrained_cfg: dict[str, Any], pools: bool) -> None:
        super().__init__()
        self.model, self.pools, self.can_quantise = model.train(), pools, can_quantise(model)
        self.pretrained_cfg = pretrained_cfg
        resizable = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizable else {}

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        staged, numbered = (
            r"^model\..*?\.(\d+)\.(?:layers|blocks)\.(\d+)\.",
            r"^model\..*?\.(\d+)\.",
        )
        return {"stem": r"^model\.embed", "blocks": [(staged, None), (numbered, None)]}

    def example(self) -> Tensor:
        size = getattr(self.model.config, "image_size", None) or USUAL_SIDE
        side = min(size if isinstance(size, int) else size[0], USUAL_SIDE if self.options else 4096)
        return torch.zeros(1, self.model.config.num_channels, side, side)

    def forward(self, images: Tensor) -> Tensor:
        """The model's own pooling; or else a map, the class token or the mean token."""
        images = images.flip(1) if self.pretrained_cfg.get("bgr") else images
        if self.can_quantise and is_quantising():
            return torch.from_numpy(Dino.class_tokens(self.model, images))
        output = self.model(pixel_values=images, **self.options)
        if self.pools and (pooled := getattr(output, "pooler_output", None)) is not None:
            return pooled.flatten(1)
        hidden = output.last_hidden_state
        if hidden.ndim == 4:
            return hidden
        embeddings = getattr(self.model, "embeddings", None)
        has_class_token = getattr(embeddings, "cls_token", None) is not None
        return hidden[:, 0] if has_class_token else hidden.mean(1)


def describe(name: str) -> dict[str, Any]:
    """All but the weights, as plain data, so that a checkpoint opens without the hub."""
    with transformers_for(name) as transformers:
        config = read_config(transformers, name)
        if type(config) in transformers.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING:
            config = config.vision_config
        if not hasattr(config, "num_channels"):
            return _describe_text_model(transformers, name, config)
        processor = transformers.AutoImageProcessor.from_pretrained(
            name, trust_remote_code=False, **pinned(name)
        )
        pixels = describe_pixels(processor, config.num_channels)
    return {"config": config.to_json_string(use_diff=False), **pixels, "pools": True}


def describe_pixels(processor: Any, channels: int) -> dict[str, Any]:
    """By what it makes of flat colours, since each processor has options of its own."""
    size, mode = (USUAL_SIDE, USUAL_SIDE), "L" if channels == 1 else "RGB"
    flats = [Image.new(mode, size, colour) for colour in ("black", "white", "red")]
    values = processor(flats, return_tensors="pt")["pixel_values"].double()
    black, white, red = values[:, :, values.shape[2] // 2, values.shape[3] // 2]
    is_flipped = bool((red - black).abs().argmax() == 2)
    mean, std = (
        [round(value, 6) for value in part.tolist()][:: -1 if is_flipped else 1]
        for part in (-black / (white - black), 1 / (white - black))
    )
    return {"mean": mean, "std": std, "bgr": is_flipped}


def _describe_text_model(transformers: Any, name: str, config: Any) -> dict[str, Any]:
    if not hasattr(text_config := config.get_text_config(), "vocab_size"):
        raise InvalidValueError(
            f"a {config.model_type} model takes neither images alone nor text alone"
        )
    tokenizer = fast_tokenizer(transformers, name, config)
    positions = max(0, getattr(text_config, "max_position_embeddings", None) or 0)
    return {
        "config": config.to_json_string(use_diff=False),
        "tokenizer": prepared(tokenizer.backend_tokenizer, name, pooling := describe_pooling(name)),
        "most_tokens": min(positions or tokenizer.model_max_length, tokenizer.model_max_length),
        "pooling": pooling,
    }


def build(name: str, description: dict[str, Any], download: bool) -> nn.Module:
    with transformers_for(name) as transformers:
        config = stored_config(transformers, description)
        model = load_model(
            transformers.AutoModel, name, config, torch.float32, download, "decoder."
        )
        pooling = Pooling(description.get("pooling"))
        if download:
            pooling.download(name)
    # A ViT's pooler is a layer that classification checkpoints leave untrained.
    if isinstance(getattr(getattr(model, "pooler", None), "dense", None), nn.Linear):
        model.pooler = None
    if "tokenizer" not in description:
        pixels = {key: description.get(key) for key in ("mean", "std", "bgr")}
        return ImageEncoder(model, pixels, description.get("pools", False))
    encoder = TextEncoder(model, pooling)
    if download and encoder.reads_padding():
        raise InvalidValueError(
            f"cannot load hf:{name}: a {config.model_type} model's features change with a text's "
            "padding, so they would depend on the other texts of a batch"
        )
    return encoder


def read_config(transformers: Any, name: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **pinned(name))
    if hasattr(config, "mask_ratio"):  # A masked autoencoder would see a random part of an image.
        config.mask_ratio = 0.0
    # BigBird would switch to this for good at its first short text.
    if getattr(config, "attention_type", None) == "block_sparse":
        config.attention_type = "original_full"
    return config


def stored_config(transformers: Any, description: dict[str, Any]) -> Any:
    def with_floats(found: dict[str, Any]) -> Any:
        return float(found["__float__"]) if found.keys() == {"__float__"} else found

    return transformers.AutoConfig.for_model(
        **json.loads(description["config"], object_hook=with_floats)
    )


def fast_tokenizer(transformers: Any, name: str, config: Any) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        name, trust_remote_code=False, **pinned(name)
    )
    # Where its files are missing, transformers makes up a tokenizer of the special tokens.
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InvalidValueError(f"this {config.model_type} model has no tokenizer.json")
    return tokenizer


def load_model(
    auto: Any, name: str, config: Any, dtype: torch.dtype, download: bool, *dropped: str
) -> Any:
    """`dropped` are the starts of the names of an encoder-decoder's weights that will not run."""
    options = {"dtype": dtype, "trust_remote_code": False}
    if not download:
        return auto.from_config(config, **options)
    # Kernels from the hub have no price, and a loaded checkpoint would not have them.
    options |= {"use_kernels": False, "output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = auto.from_pretrained(name, config=config, **options, **pinned(name))
    lacking = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    unused = dropped if config.is_encoder_decoder else ()
    if lacking := {key for key in lacking if not (_OPTIONAL.search(key) or key.startswith(unused))}:
        found = min(report["unexpected_keys"], default=None)
        raise InvalidValueError(
            f"its files lack {len(lacking)} of the weights of a {config.model_type} model, or have "
            f"them in another shape, such as {min(lacking)}. Those would be random"
            + (f". The files have others, such as {found}" if found else "")
        )
    return model


@contextmanager
def transformers_for(name: str) -> Iterator[Any]:
    import transformers
    from huggingface_hub.errors import StrictDataclassError

    verbosity = transformers.logging.get_verbosity()
    # It would warn of every classifier weight that an encoder leaves out.
    transformers.logging.set_verbosity_error()
    try:
        yield transformers
    except (OSError, ValueError, ImportError, StrictDataclassError) as error:
        raise InvalidValueError(f"cannot load hf:{name}: {error}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
