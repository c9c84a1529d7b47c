"""Tiny language models with random weights, and prompts for them."""

import atexit
import copy
import shutil
import tempfile
from functools import cache
from typing import Any

import numpy as np

from streamcl.core.rng import seeded

WORDS = "red green blue one two three cat dog fox".split()
_SPECIAL = ["<pad>", "</s>", "<unk>", "<user>", "<bot>"]
_PICTURE = ["<image>", "<fake_token_around_image>", "<global-img>"]
_IDS = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None, "vocab_size": 24}
_LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
_LLAMA = _IDS | _LAYERS | {"num_hidden_layers": 2, "initializer_range": 0.3}
_CONFIGS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "t5": _IDS
    | {
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 32,
        "num_layers": 1,
        "num_heads": 2,
        "decoder_start_token_id": 0,
    },
    "idefics3": {
        "text_config": _LLAMA | {"model_type": "llama"},
        "vision_config": _LAYERS
        | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 4, "initializer_range": 0.3},
        **{"image_token_id": len(_SPECIAL), "pad_token_id": 0, "initializer_range": 0.3},
    },
}
_CHAT = (
    "{% for turn in messages %}{{ '<user>' if turn.role == 'user' else '<bot>' }}"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{{ part.text or '<image>' }}{% endfor %}{% endif %}</s>{% endfor %}"
    "{{ '<bot>' if add_generation_prompt }}"
)


def lessons(count: int, seed: int = 0) -> list[tuple[str, str]]:
    """Prompts and answers of several lengths."""
    rng = np.random.default_rng(seed)
    prompts = [rng.choice(WORDS, rng.integers(2, 8)).tolist() for _ in range(count)]
    return [(" ".join(words), " ".join(words[: 1 + len(words) % 3])) for words in prompts]


@cache
def tiny_language_model(architecture: str) -> str:
    """The backbone for "llama", "t5" or "idefics3". Its folder lasts as long as the process."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(), ignore_errors=True)
    vocabulary = {word: index for index, word in enumerate([*_SPECIAL, *_PICTURE, *WORDS])}
    inner = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    inner.add_special_tokens([*_SPECIAL, *_PICTURE])
    saved: Any = transformers.TokenizersBackend(
        tokenizer_object=inner, eos_token="</s>", pad_token="<pad>", chat_template=_CHAT
    )
    auto: Any = (
        transformers.AutoModelForSeq2SeqLM
        if architecture == "t5"
        else transformers.AutoModelForCausalLM
    )
    if architecture == "idefics3":
        images, auto = (
            transformers.Idefics3ImageProcessor(),
            transformers.AutoModelForImageTextToText,
        )
        saved = transformers.Idefics3Processor(images, saved, chat_template=_CHAT)
    saved.save_pretrained(folder)
    config = transformers.AutoConfig.for_model(
        architecture, **copy.deepcopy(_CONFIGS[architecture])
    )
    with seeded(0):
        auto.from_config(config).save_pretrained(folder)
    return f"hf:{folder}"
