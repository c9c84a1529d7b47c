"""Finding, in each block of an unmodified ViT, the layer that holds experts."""

from torch import nn

from streamcl.networks.low_rank import NothingToAdaptError, frozen_copy
from streamcl.networks.structure import linear_layers
from streamcl.recipes.artihippo.layers import ExpertLayer, Gate, TaskTokens, Unfused

PLACEMENTS = ("projection", "query", "key", "value", "mlp")
_ATTENTION_NAMES = ("attn", "attention", "self_attn")


def with_experts(backbone: nn.Module, placement: str) -> nn.Module:
    """A fixed copy that shares the backbone's tensors, with an empty bank in each block."""
    module = frozen_copy(backbone)
    blocks = _blocks(module)
    if not blocks:
        raise NothingToAdaptError(
            "artihippo needs a Vision Transformer, such as hf:facebook/dinov2-small or "
            "timm:vit_small_patch16_224.augreg_in21k, and this backbone has no attention block"
        )
    for block, attention in blocks:
        name = "mlp" if placement == "mlp" else attention
        branch = getattr(block, name, nn.Identity())
        layer = _plastic_layer(branch, placement)
        branch.set_submodule(layer, ExpertLayer(linear_layers(branch)[layer]))
        block.add_module(name, Gate(branch))
    first, prompts = blocks[0][0], TaskTokens()
    first.add_module("prompts", prompts)
    first.register_forward_pre_hook(prompts.add_to)
    return module.eval()


def _blocks(module: nn.Module) -> list[tuple[nn.Module, str]]:
    """Each member of a stack that has attention, and its name for it."""
    stacks = (m for m in module.modules() if isinstance(m, nn.Sequential | nn.ModuleList))
    return [
        (block, name)
        for stack in stacks
        for block in stack
        for name, _ in block.named_children()
        if name in _ATTENTION_NAMES
    ]


def _plastic_layer(branch: nn.Module, placement: str) -> str:
    names = list(linear_layers(branch))
    if placement not in ("projection", "mlp"):
        if "qkv" in names:
            branch.add_module("qkv", Unfused(linear_layers(branch)["qkv"]))
        wanted = (placement, placement[0], f"{placement[0]}_proj")
        names = [name for name in linear_layers(branch) if name.rpartition(".")[2] in wanted]
    if not names:
        raise NothingToAdaptError(f"placement={placement} matches no layer of this backbone")
    return names[-1]
