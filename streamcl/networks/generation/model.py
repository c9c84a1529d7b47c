"""A generative transformers model: its passes for training, its vision tower, and generation."""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from streamcl.networks.generation.padding import RealTokensOnly
from streamcl.networks.low_rank import AdaptedLinear
from streamcl.networks.text import PADDING


class LanguageModel(nn.Module):
    #: An image's side and its number of tokens; 0 where it takes none.
    side: int
    image_tokens: int

    def __init__(self, model: Any, end: int, recomputes: bool) -> None:
        super().__init__()
        self.model, self.end, self.recomputes = model, end, recomputes
        self.sees = hasattr(model.config, "vision_config")
        self.has_encoder = model.config.is_encoder_decoder
        names = {layer: f"model.{name}" for name, layer in model.named_modules()}
        fixed = [model.get_output_embeddings()]
        fixed += [model.model.vision_model, model.model.connector] if self.sees else []
        #: The tower's output is stored, and the vocabulary's layer sees no whole samples.
        self.unadapted = tuple(names[layer] for layer in fixed)
        if recomputes:
            model.gradient_checkpointing_enable(
                {"use_reentrant": False, "preserve_rng_state": False}
            )
            model.disable_input_require_grads()
        # The checkpoint's own settings might sample, or penalise repeats.
        usual = model.generation_config
        model.generation_config = type(usual)(decoder_start_token_id=usual.decoder_start_token_id)
        self.start = usual.decoder_start_token_id
        self.ends = sorted({end, *np.ravel(usual.eos_token_id or end).tolist()})
        self.register_state_dict_post_hook(_drop_tied)

    @property
    def token_flops(self) -> int:
        """Of projecting one position onto the vocabulary."""
        return 2 * self.model.get_output_embeddings().weight.numel()

    def ready_to_adapt(self) -> None:
        """transformers recomputes only the blocks that are in training mode. Dropout stays off."""
        from transformers.modeling_layers import GradientCheckpointingLayer

        for layer in list(self.modules()):
            if isinstance(layer, GradientCheckpointingLayer):
                layer.training = layer.gradient_checkpointing
            # Merges would be lost in a bf16 weight's rounding.
            if isinstance(layer, AdaptedLinear):
                layer.float()
            # The same formula, in one operator instead of eight.
            if type(getattr(layer, "act", None)).__name__ == "NewGELUActivation":
                layer.act = nn.GELU("tanh").eval()

    def block_of(self, weight: str) -> str:
        numbered = re.match(r".*?\.\d+(?=\.)", weight)
        return numbered[0] if numbered else weight

    def forward(
        self,
        ids: Tensor,
        split: int = 0,
        places: Tensor | None = None,
        seen: Tensor | None = None,
        real: Sequence[Tensor | slice] = (),
    ) -> Tensor:
        """Logits at `places` alone, which count along the decoder's rows; by default, their first.

        With an encoder, the decoder's ids start at column `split`. `real` has the encoder's and
        the decoder's positions that are no padding.
        """

        def at_places(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            return (inputs[0][:, 0] if places is None else inputs[0].flatten(0, 1)[places])[None]

        # Padding comes last, so no real position of a decoder attends to it.
        given = self._inputs(ids[:, :split] if self.has_encoder else ids, seen)
        if self.has_encoder:
            given["attention_mask"] = (ids[:, :split] != PADDING).long()
            given["decoder_input_ids"] = ids[:, split:].clamp(min=0)
        vocabulary, shapes = self.model.get_output_embeddings(), (ids[:, :split], ids[:, split:])
        positions = {
            tuple(part.shape): torch.arange(part.numel(), device=ids.device)[kept]
            for part, kept in zip(shapes, real, strict=False)
        }
        # A block that is recomputed would run again outside the mode.
        skipping = RealTokensOnly(positions, vocabulary.weight) if not self.recomputes else None
        with vocabulary.register_forward_pre_hook(at_places), skipping or nullcontext():
            return self.model(**given, use_cache=False).logits[0]

    def look(self, pixels: Tensor) -> Tensor:
        """From normalised images, to images × tokens × width."""
        inner = self.model.model
        return inner.connector(
            inner.vision_model(pixels.to(inner.vision_model.dtype)).last_hidden_state
        )

    def write(self, ids: Tensor, seen: Tensor | None, maximum: int) -> list[list[int]]:
        """Greedily. A decoder's prompts have their padding first."""
        written = self.model.generate(
            **self._inputs(ids, seen),
            attention_mask=(ids != PADDING).long(),
            max_new_tokens=maximum,
            eos_token_id=self.ends,
            pad_token_id=self.end,
            use_cache=True,
        )
        rows = written[:, 1 if self.has_encoder else 0 if seen is not None else ids.shape[1] :]
        return [list(takewhile(lambda id: id not in self.ends, row)) for row in rows.tolist()]

    def _inputs(self, ids: Tensor, seen: Tensor | None) -> dict[str, Tensor]:
        """`seen` has, for each row, what stands at its image tokens in order."""
        if seen is None:
            return {"input_ids": ids.clamp(min=0)}
        words = self.model.get_input_embeddings()(ids.clamp(min=0))
        marked = ids == self.model.config.image_token_id
        order = (marked.cumsum(1) - 1).clamp(min=0)[..., None].expand_as(words)
        return {
            "inputs_embeds": seen.to(words.dtype).gather(1, order).where(marked[..., None], words)
        }


def _drop_tied(module: nn.Module, state: dict[str, Tensor], prefix: str, _: object) -> None:
    """A checkpoint would hold the embeddings up to three times."""
    every = dict(module.named_parameters(remove_duplicate=False))
    for name in every.keys() - dict(module.named_parameters()).keys():
        del state[prefix + name]
