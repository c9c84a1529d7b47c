"""Building a generative model, from the hub or from what a checkpoint holds."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from streamcl.core.errors import InvalidValueError, check_integer
from streamcl.core.rng import seeded
from streamcl.core.torch_private import without_dispatch_modes
from streamcl.networks.catalog import Backbone
from streamcl.networks.chat_template import describe_form
from streamcl.networks.generation.model import LanguageModel
from streamcl.networks.huggingface import (
    fast_tokenizer,
    load_model,
    read_config,
    stored_config,
    transformers_for,
)
from streamcl.networks.prompt_tokens import PromptReader
from streamcl.networks.tokens import DEFAULT_TOKENS, MAX_TOKENS, MIN_TOKENS

SEEING_TYPES = ("idefics3", "smolvlm")
#: The default of `max_tokens` for a chat model, whose prompts may have several turns.
CHAT_TOKENS = 512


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
        config = stored_config(transformers, description)
        side, image_tokens = _image_form(config, chosen.image_size)
        auto = transformers.AutoModelForCausalLM
        auto = transformers.AutoModelForImageTextToText if _has_tower(config) else auto
        auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else auto
        dtype = torch.bfloat16 if chosen.base_precision == "bf16" else torch.float32
        model = load_model(auto, name, config, dtype, download)
        if download and config.is_encoder_decoder:
            _note_opening(model, description["form"])
        reader = _reader(description, config, chosen, image_tokens)
    usual, vocabulary = model.generation_config, model.get_output_embeddings()
    tied = vocabulary.weight is model.get_input_embeddings().weight
    if download:  # A configuration alone tells neither, as flan-t5's shows.
        description |= {"ends": [usual.decoder_start_token_id, usual.eos_token_id], "tied": tied}
    elif tied and not description["tied"]:
        vocabulary.weight = nn.Parameter(torch.empty_like(vocabulary.weight))
    usual.decoder_start_token_id, usual.eos_token_id = description["ends"]
    module = LanguageModel(model, reader.form["end"], reader.opening, chosen.recompute)
    if download:
        _check_passes(module, name)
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
    config = read_config(transformers, name)
    sees, has_tower = config.model_type in SEEING_TYPES, _has_tower(config)
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not masked
    pairs = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    if not (
        type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if has_tower
        else causal or pairs
    ):
        raise InvalidValueError(f"a {config.model_type} model does not write text")
    tokenizer, found = fast_tokenizer(transformers, name, config), {}
    if has_tower:
        processor, _ = transformers.ProcessorMixin.get_processor_dict(name)
        tokenizer.chat_template = processor.get("chat_template") or tokenizer.chat_template
    if sees:
        images = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        found["pixels"] = {"mean": list(images.image_mean), "std": list(images.image_std)}
    return found | {
        "config": config.to_json_string(use_diff=False),
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "form": describe_form(tokenizer, config, max_images if sees else 0),
    }


def _check_passes(module: LanguageModel, name: str) -> None:
    refusal = f"cannot teach hf:{name}: a {module.model.config.model_type} model"
    try:
        with without_dispatch_modes(), seeded(0):
            agrees = module.trains_as_it_writes()
    except Exception as error:  # It is foreign code, and may fail in any way.
        raise InvalidValueError(f"{refusal} fails on a plain prompt, with {error!r}") from error
    if not agrees:
        raise InvalidValueError(f"{refusal} reads a prompt otherwise when an answer follows it")


def _has_tower(config: Any) -> bool:
    return hasattr(config, "vision_config")


def _note_opening(model: Any, form: dict[str, Any]) -> None:
    """A checkpoint may force its first token, or leave its decoder's start to the labels."""
    usual = model.generation_config
    if usual.forced_bos_token_id is not None:
        form["opening"] = [usual.forced_bos_token_id]
    if usual.decoder_start_token_id is None:
        labels = torch.tensor([[*form["opening"], *form["closing"]]])
        usual.decoder_start_token_id = int(
            model.prepare_decoder_input_ids_from_labels(labels)[0, 0]
        )


def _image_form(config: Any, image_size: int | None) -> tuple[int, int]:
    """An image's side and its tokens; 0 for a model that takes none."""
    if config.model_type not in SEEING_TYPES:
        if image_size:
            raise InvalidValueError("it takes no images here, so leave out image_size")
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
    maximum = getattr(config.get_text_config(), "max_position_embeddings", None) or math.inf
    is_roomy = description["form"]["chat"] and maximum >= 2 * CHAT_TOKENS + chosen.answer_tokens
    usual = CHAT_TOKENS if is_roomy else DEFAULT_TOKENS
    tokens = usual if chosen.max_tokens is None else chosen.max_tokens
    tokens = check_integer("max_tokens", tokens, MIN_TOKENS, MAX_TOKENS)
    reader = PromptReader(description, tokens, chosen.answer_tokens, image_tokens)
    lengths = reader.length, chosen.answer_tokens
    needed = max(lengths) if config.is_encoder_decoder else sum(lengths)
    if needed > maximum:
        raise InvalidValueError(
            f"it takes {maximum} tokens, not {needed}; lower max_tokens or answer_tokens"
        )
    return reader
