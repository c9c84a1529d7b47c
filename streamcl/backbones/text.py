"""Features of token ids, from an encoder, an encoder-decoder or a causal language model."""

import re
from typing import Any

from torch import Tensor, nn

from streamcl.core.texts import PADDING


class TextEncoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.train()
        model.config.use_cache = False
        if model.config.is_encoder_decoder:
            model.decoder = None  # With no prompt, its state is almost the same for every text.

    def block_of(self, weight: str) -> str:
        """A numbered layer, or else the model's own part, such as its embeddings."""
        numbered = re.match(r".*?\.\d+(?=\.)", weight)
        if numbered:
            return numbered[0]
        return ".".join(weight.split(".")[: 3 if self.model.config.is_encoder_decoder else 2])

    def forward(self, ids: Tensor) -> Tensor:
        """The mean over the real tokens."""
        config, real = self.model.config, ids != PADDING
        ids = ids.where(real, getattr(config, "pad_token_id", None) or 0)
        encoder = self.model.encoder if config.is_encoder_decoder else self.model
        hidden = encoder(input_ids=ids, attention_mask=real.long()).last_hidden_state
        return (hidden.float() * real[..., None]).sum(1) / real.sum(1, keepdim=True)
