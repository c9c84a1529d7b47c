"""Tiny, randomly initialised transformers, with attention layers to adapt."""

import numpy as np
import torch
import transformers
from helpers import tiny_vit
from tokenizers import Tokenizer, models, pre_tokenizers

import streamcl

WORDS = "[PAD] [UNK] red green blue one two three cat dog fox and the of".split()
TOPICS = {"colour": WORDS[2:5], "number": WORDS[5:8], "animal": WORDS[8:11]}
TEXT_CONFIGS = {
    "distilbert": {"dim": 16, "hidden_dim": 32, "n_layers": 2, "n_heads": 2},
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2},
    "llama": {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    },
}


def adapting(method, rate=0.25, device="cpu", freeze_depth=None, **settings):
    return streamcl.create(
        method,
        backbone=tiny_vit(),
        budget=streamcl.Budget(updates_per_sample=rate, memory="2MiB"),
        image_size=8,
        freeze_depth=freeze_depth,
        seed=1,
        device=device,
        settings={"rank": 2, "learning_rate": 0.01, "segment_samples": 20, "precision": "fp32"}
        | settings,
    )


def save_text_model(kind, folder, **changes):
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.TokenizersBackend(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = TEXT_CONFIGS[kind] | changes
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(WORDS), **sizes)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        transformers.AutoModel.from_config(config).save_pretrained(folder)
    return f"hf:{folder}"


def save_image_model(folder):
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, mlp_ratio=1, patch_size=56
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        transformers.Dinov2Model(config).save_pretrained(folder)
    transformers.BitImageProcessor().save_pretrained(folder)
    return f"hf:{folder}"


def tiny_encoder(folder):
    """It can hardly tell "red" from "green". As a real one's, its passes outweigh the head."""
    name = save_text_model("distilbert", folder, hidden_dim=1024, n_layers=1)
    model = transformers.AutoModel.from_pretrained(folder)
    words = model.get_input_embeddings().weight.detach()
    words[3].lerp_(words[2], 0.7)
    model.save_pretrained(folder)
    return name


def hard_texts(count, seed):
    """For that encoder. One word of ten tells the class."""
    rng = np.random.default_rng(seed)
    rows = np.c_[rng.integers(2, 4, count), rng.integers(4, len(WORDS), (count, 9))]
    return [(" ".join(WORDS[n] for n in row), ("even", "odd")[row[0] % 2]) for row in rows]


def hard_images(count):
    rows = np.random.default_rng(0).integers(0, 256, (count, 4, 4, 3), np.uint8)
    return [(pixels, bool(pixels[0, 0, 0] > 127)) for pixels in rows]


def texts(count, rng, longest=6):
    """Each text's words are of its topic."""
    labels = rng.choice(list(TOPICS), count).tolist()
    return [(" ".join(rng.choice(TOPICS[y], rng.integers(2, longest + 1))), y) for y in labels]
