"""Building a generative model, from the hub or from what a checkpoint holds."""

import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from streamcl.core.errors import InvalidValueError, check_integer
from streamcl.core.rng import seeded
from streamcl.networks.catalog import DEFAULT_TOKENS, MAX_TOKENS, MIN_TOKENS, Backbone
from streamcl.networks.generation.model import LanguageModel
from streamcl.networks.huggingface import fast_tokenizer, load_model, transformers_for
from streamcl.networks.prompt_tokens import PromptReader, describe_form

SEEING_TYPES = ("idefics3", "smolvlm")


@dataclass(frozen=True)
class GenerationOptions:
    """What the user chose."""

    max_tokens: int | None
    image_size: int | None
    answer_tokens: int
    max_images: int
    base_precision: str
    recompute: bool


def make_language_model(
    source: object, chosen: GenerationOptions, seed: int, description: dict[str, Any] | None = None
) -> Backbone:
    """With a `description`, its weights are random until a checkpoint replaces them."""
    if not (isinstance(source, str) and source.startswith("hf:")):
        raise InvalidValueError(
            f"text answers need a model such as hf:google/flan-t5-small, not {source!r:.60}"
        )
    name, download = source.removeprefix("hf:"), description is None
    with transformers_for(name) as transformers, seeded(seed):
        description = description or _describe(transformers, name, chosen.max_images)
        config = transformers.AutoConfig.for_model(**json.loads(description["config"]))
        side, image_tokens = _image_form(config, chosen.image_size)
        reader = _reader(description, config, chosen, image_tokens)
        auto = (
            transformers.AutoModelForImageTextToText if side else transformers.AutoModelForCausalLM
        )
        auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else auto
        dtype = torch.bfloat16 if chosen.base_precision == "bf16" else torch.float32
        model = load_model(auto, name, config, dtype, download)
    usual, vocabulary = model.generation_config, model.get_output_embeddings()
    tied = vocabulary.weight is model.get_input_embeddings().weight
    if download:  # A configuration alone tells neither, as flan-t5's shows.
        description |= {"ends": [usual.decoder_start_token_id, usual.eos_token_id], "tied": tied}
    elif tied and not description["tied"]:
        vocabulary.weight = nn.Parameter(torch.empty_like(vocabulary.weight))
    usual.decoder_start_token_id, usual.eos_token_id = description["ends"]
    module = LanguageModel(model, description["form"]["end"], chosen.recompute)
    vars(module).update(
        pretrained_cfg=description.get("pixels", {}), side=side, image_tokens=image_tokens
    )
    return Backbone(
        module,
        (reader.length, 1),
        False,
        description=description,
        reader=reader,
        has_vision_tower=bool(side),
    )


def _describe(transformers: Any, name: str, max_images: int) -> dict[str, Any]:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    sees = hasattr(config, "vision_config")
    if sees and config.model_type not in SEEING_TYPES:
        raise InvalidValueError(
            f"prompts with images need {' or '.join(SEEING_TYPES)}, not {config.model_type}"
        )
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not masked
    if not (sees or causal or type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING):
        raise InvalidValueError(f"a {config.model_type} model does not write text")
    tokenizer, found = fast_tokenizer(transformers, name, config), {}
    if sees:
        processor = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
        tokenizer.chat_template, images = processor.chat_template, processor.image_processor
        found["pixels"] = {"mean": list(images.image_mean), "std": list(images.image_std)}
    return found | {
        "config": config.to_json_string(use_diff=False),
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "form": describe_form(tokenizer, config, max_images if sees else 0),
    }


def _image_form(config: Any, image_size: int | None) -> tuple[int, int]:
    """An image's side and its tokens; 0 for a model that takes none."""
    if not hasattr(config, "vision_config"):
        if image_size:
            raise InvalidValueError("it takes no images, so leave out image_size")
        return 0, 0
    step, maximum = (
        config.vision_config.patch_size * config.scale_factor,
        config.vision_config.image_size,
    )
    if (side := image_size or maximum) % step or side > maximum:
        raise InvalidValueError(f"image_size must be a multiple of {step}, up to {maximum}")
    return side, (side // step) ** 2


def _reader(
    description: dict[str, Any], config: Any, chosen: GenerationOptions, image_tokens: int
) -> PromptReader:
    tokens = DEFAULT_TOKENS if chosen.max_tokens is None else chosen.max_tokens
    tokens = check_integer("max_tokens", tokens, MIN_TOKENS, MAX_TOKENS)
    reader = PromptReader(description, tokens, chosen.answer_tokens, image_tokens)
    lengths = reader.length, chosen.answer_tokens
    needed = max(lengths) if config.is_encoder_decoder else sum(lengths)
    if needed > (maximum := getattr(config.get_text_config(), "max_position_embeddings", needed)):
        raise InvalidValueError(
            f"it takes {maximum} tokens, not {needed}; lower max_tokens or answer_tokens"
        )
    return reader
