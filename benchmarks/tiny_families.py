"""Tiny, random models of many families, saved in the hub's layout."""

import inspect
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL = ["<pad>", "</s>", "<s>", "<|turn|>", "<image>", "<fake_token_around_image>"]
SPECIAL += ["<global-img>"]
CHAT = (
    "{% for turn in messages %}<|turn|>{{ turn.role[0] }}\n"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{{ part.text or '<image>' }}{% endfor %}{% endif %}</s>{% endfor %}"
    "{{ '<|turn|>a\n' if add_generation_prompt }}"
)
#: Each value goes to whichever of these names a family's configuration has.
_SIZES = {
    "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim": 32,
    "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim": 48,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 16,
    "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers": 2,
    "num_attention_heads num_heads n_head n_heads num_key_value_heads": 2,
    "encoder_attention_heads decoder_attention_heads num_experts_per_tok": 2,
    "head_dim d_kv image_size": 16,
    "num_experts num_local_experts patch_size": 4,
    "vocab_size": 272,
    "initializer_range init_std": 0.2,
    "pad_token_id": 0,
    "eos_token_id decoder_start_token_id": 1,
    "bos_token_id": 2,
}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
_STAGES = {"depths": [1, 1], "hidden_sizes": [8, 16], "num_stages": 2, "image_size": 32}
#: By kind, each family with what it needs beyond `_SIZES`.
FAMILIES: dict[str, dict[str, dict[str, Any]]] = {
    "Text encoder": {
        **{name: {} for name in ["bert", "roberta", "distilbert", "mpnet", "electra", "albert"]},
        "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
        "modernbert": {"local_attention": 8},
        "longformer": {"attention_window": 16},
        "big_bird": {},
    },
    "Causal": {
        **{name: {} for name in ["llama", "qwen2", "qwen3", "phi3", "gpt_neox", "opt"]},
        **{name: {} for name in ["gpt2", "falcon", "bloom"]},
        "gemma2": {"sliding_window": 8},
    },
    "Experts": {"mixtral": {}, "qwen3_moe": {}, "gpt_oss": {}},
    "State space or hybrid": {
        "mamba2": {"num_heads": 4, "n_groups": 1, "state_size": 8, "chunk_size": 16},
        "bamba": _MAMBA | {"attn_layer_indices": [1]},
        "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
        "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
        "lfm2": {"layer_types": ["conv", "full_attention"]},
    },
    "Encoder-decoder": {
        "t5": {"decoder_start_token_id": 0},
        **{name: {} for name in ["mt5", "bart", "mbart"]},
        "led": {"attention_window": 16},
    },
    "Vision": {
        **{name: {} for name in ["vit", "dinov2", "beit", "vit_mae", "clip", "siglip"]},
        "swin": {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2},
        "convnext": _STAGES | {"layer_scale_init_value": 1.0},
    },
    "Vision-language": {"idefics3": {"image_token_id": SPECIAL.index("<image>")}},
    "Vision-language, on text alone": {
        "llava": {},
        "mistral3": {},
        "qwen2_5_vl": {
            "text_config": {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 3, 3]}},
            "vision_config": {"depth": 1, "out_hidden_size": 32},
        },
        "gemma3": {"mm_tokens_per_image": 4},
        "qwen3_5": {
            "text_config": {
                "layer_types": ["linear_attention", "full_attention"],
                **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
                **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
            },
            "vision_config": {"depth": 1, "out_hidden_size": 32},
        },
    },
}
KINDS = {family: kind for kind, families in FAMILIES.items() for family in families}
AUTO_CLASSES = {
    **dict.fromkeys(FAMILIES, transformers.AutoModelForCausalLM),
    **dict.fromkeys(["Text encoder", "Vision"], transformers.AutoModel),
    **{kind: transformers.AutoModelForImageTextToText for kind in FAMILIES if "-lang" in kind},
    "Encoder-decoder": transformers.AutoModelForSeq2SeqLM,
}


def shrunk(usual: Any, changes: dict[str, Any]) -> dict[str, Any]:
    """The arguments for a configuration like `usual`, and for those within it."""
    has = {*inspect.signature(type(usual)).parameters} & {*vars(usual)}
    sizes = {name: n for names, n in _SIZES.items() for name in names.split() if name in has}
    inner = {
        name: shrunk(part, changes.get(name, {})) | {"model_type": part.model_type}
        for name in usual.sub_configs
        if (part := getattr(usual, name))
    }
    return sizes | changes | inner


def byte_tokenizer(has_encoder: bool, template: str | None = CHAT) -> Any:
    letters = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    letters += [f"<{number}>" for number in range(_SIZES["vocab_size"] - len(letters))]
    inner = Tokenizer(models.BPE({letter: id for id, letter in enumerate(letters)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(SPECIAL)
    if has_encoder:
        inner.post_processor = processors.TemplateProcessing(
            "<s> $A </s>", None, [("<s>", 2), ("</s>", 1)]
        )
    return transformers.TokenizersBackend(
        tokenizer_object=inner, eos_token="</s>", pad_token="<pad>", chat_template=template
    )


def save_family(
    family: str, folder: Path, kind: str = "", template: str | None = CHAT, **changes: Any
) -> Any:
    """Returns the model. With a `kind`, any family of that kind will do."""
    kind = kind or KINDS[family]
    usual = transformers.AutoConfig.for_model(family)
    arguments = shrunk(usual, FAMILIES[kind].get(family, {}) | changes)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = AUTO_CLASSES[kind].from_config(type(usual)(**arguments)).eval()
    if kind == "Encoder-decoder":
        model.generation_config.forced_bos_token_id = SPECIAL.index("<s>")
    model.save_pretrained(folder)
    tokenizer = byte_tokenizer(kind in ("Text encoder", "Encoder-decoder"), template)
    if kind == "Vision":
        transformers.ViTImageProcessor(do_resize=False).save_pretrained(folder)
    elif kind == "Vision-language":
        edge = {"longest_edge": _SIZES["head_dim d_kv image_size"]}
        images = transformers.Idefics3ImageProcessor(size=edge, max_image_size=edge)
        transformers.Idefics3Processor(images, tokenizer, 4, template).save_pretrained(folder)
    else:
        tokenizer.save_pretrained(folder)
    return model
