"""A generative transformers model: its passes for training, its vision tower, and generation."""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from streamcl.networks.generation.padding import RealTokensOnly
from streamcl.networks.low_rank import AdaptedLinear
from streamcl.networks.text import MAX_LEAK, unadapted_layers
from streamcl.networks.tokens import PADDING


class LanguageModel(nn.Module):
    #: An image's side and its number of tokens; 0 where it takes none.
    side: int
    image_tokens: int

    def __init__(self, model: Any, end: int, opening: list[int], recomputes: bool) -> None:
        super().__init__()
        self.model, self.end, self.recomputes = model, end, recomputes
        #: The tokens that start every answer of an encoder-decoder, such as a language's.
        self.opening = opening
        self.has_encoder = model.config.is_encoder_decoder
        #: The vocabulary's layer sees no whole samples.
        self.unadapted = unadapted_layers(model, model.get_output_embeddings())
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
        """transformers' own checkpointing needs training mode, which turns dropout on."""
        from transformers.modeling_layers import GradientCheckpointingLayer

        for layer in list(self.modules()):
            if self.recomputes and isinstance(layer, GradientCheckpointingLayer):
                vars(layer)["forward"] = partial(
                    checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False
                )
            # Merges would be lost in a bf16 weight's rounding.
            if isinstance(layer, AdaptedLinear):
                layer.float()
            # The same formula, in one operator instead of eight.
            if type(getattr(layer, "act", None)).__name__ == "NewGELUActivation":
                layer.act = nn.GELU("tanh").eval()

    def example(self) -> Tensor:
        return torch.ones(1, 4, dtype=torch.int64)

    def block_of(self, weight: str) -> str:
        numbered = re.match(r".*?\.\d+(?=\.)", weight)
        return numbered[0] if numbered else weight

    def forward(
        self,
        ids: Tensor,
        split: int = 2,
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

    @cached_property
    def reads_padding(self) -> bool:
        """Whether a prompt gets another answer in a batch, as from a model that takes no mask."""
        ids = torch.arange(4, 8, device=self.model.device)[None]
        padded = nn.functional.pad(ids, (0, 4) if self.has_encoder else (4, 0), value=PADDING)
        return _differ(self._first_logits(ids), self._first_logits(padded))

    @torch.no_grad()
    def trains_as_it_writes(self) -> bool:
        """Whether a training pass gives an answer's first token the logits that generation does."""
        prompt, answer = torch.arange(4, 8)[None], torch.arange(8, 12)[None]
        start = torch.tensor([[self.start, *self.opening]]) if self.has_encoder else answer[:, :0]
        place = torch.tensor([(start if self.has_encoder else prompt).numel() - 1])
        logits = self(torch.cat([prompt, start, answer], 1), prompt.numel(), place)
        return not _differ(self._first_logits(prompt), logits)

    def _first_logits(self, ids: Tensor) -> Tensor:
        options = {"output_logits": True, "return_dict_in_generate": True}
        return self._generate(ids, None, 1, **options).logits[0]

    def write(self, ids: Tensor, seen: Tensor | None, maximum: int) -> list[list[int]]:
        """Greedily. A decoder's prompts have their padding first."""
        written = self._generate(ids, seen, max(1, maximum - len(self.opening)))
        given = 1 + len(self.opening) if self.has_encoder else ids.shape[1] * (seen is None)
        rows = written[:, given:].tolist()
        return [list(takewhile(lambda id: id not in self.ends, row)) for row in rows]

    def greedy(self, maximum: int) -> Any:
        """The `GenerationConfig` under which the plain model writes as this does."""
        return type(self.model.generation_config)(
            decoder_start_token_id=self.start,
            forced_bos_token_id=self.opening[0] if self.opening else None,
            eos_token_id=self.ends,
            pad_token_id=self.end,
            max_new_tokens=maximum,
        )

    def _generate(self, ids: Tensor, seen: Tensor | None, tokens: int, **options: Any) -> Any:
        if self.opening:
            options["decoder_input_ids"] = ids.new_tensor([[self.start, *self.opening]] * len(ids))
        return self.model.generate(
            **self._inputs(ids, seen),
            attention_mask=(ids != PADDING).long(),
            max_new_tokens=tokens,
            eos_token_id=self.ends,
            pad_token_id=self.end,
            use_cache=True,
            **options,
        )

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


def _differ(logits: Tensor, others: Tensor) -> bool:
    return bool((logits - others).norm() > MAX_LEAK * logits.norm())


def _drop_tied(module: nn.Module, state: dict[str, Tensor], prefix: str, _: object) -> None:
    """A checkpoint would hold the embeddings up to three times."""
    every = dict(module.named_parameters(remove_duplicate=False))
    for name in every.keys() - dict(module.named_parameters()).keys():
        del state[prefix + name]
