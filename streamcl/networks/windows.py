"""Reading a long text in windows, each of which has the special tokens of a text of its own."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from streamcl.networks.tokens import PADDING

_WINDOWS_AT_ONCE = 64


class Windows(NamedTuple):
    """All but the last are full, so that texts with the same opening share their first ones."""

    size: int
    #: How many tokens the tokenizer puts before a text, with any prompt, and after it.
    lead: int
    tail: int

    @classmethod
    def of(cls, tokenizer: Any, size: int) -> Self:
        probes = (tokenizer.encode(word).special_tokens_mask for word in ("a", "the"))
        is_special = min(probes, key=len)
        tail = is_special[::-1].index(0)
        return cls(size, len(is_special) - 1 - tail, tail)

    @property
    def body(self) -> int:
        return self.size - self.lead - self.tail

    def tokens_in(self, count: int) -> int:
        """The length of a text that fills so many."""
        return self.size + (count - 1) * self.body

    def lengths(self, tokens: int) -> tuple[int, int]:
        """How many full windows come before a text's last, and how long that is."""
        before = max(0, -((self.size - tokens) // self.body))
        return before, max(2, tokens - before * self.body)

    def pooled(self, encode: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
        """The windows' mean features, each weighted by the root of its length."""
        if not (is_traced := torch.compiler.is_exporting()) and ids.shape[1] <= self.size:
            return encode(ids)
        windows, counts = self._split(ids)
        if is_traced:
            features = encode(windows).where(counts.flatten()[:, None] > 0, 0)
        else:
            features = self._encoded(encode, windows, counts.flatten())
        weights = counts.float().sqrt()[..., None]
        return (features.unflatten(0, counts.shape) * weights).sum(1) / weights.sum(1)

    def _split(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """As many windows for each text, and how many of the text's own tokens each one has."""
        (size, lead, tail), length = self, ids.shape[1]
        most = torch.sym_max(1, (length - lead - tail + self.body - 1) // self.body)
        starts = self.body * torch.arange(most, device=ids.device)[:, None]
        places = torch.arange(torch.sym_min(length, size), device=ids.device)
        end = (ids != PADDING).sum(1)[:, None, None] - tail
        counts = (end - lead - starts).clamp(0, self.body)
        beyond = places - lead - counts
        sources = torch.where(beyond < 0, places + starts * (places >= lead), end + beyond)
        windows = ids.gather(1, sources.clamp(0, length - 1).flatten(1)).view_as(sources)
        counts = counts.maximum((starts == 0).long())  # A text may be nothing but markup.
        return windows.where(beyond < tail, PADDING).flatten(0, 1), counts[..., 0]

    def _encoded(
        self, encode: Callable[[Tensor], Tensor], windows: Tensor, counts: Tensor
    ) -> Tensor:
        """With no pass for an empty window, and the full ones apart from the others."""
        groups = (counts == self.body, (counts > 0) & (counts < self.body))
        chunks = [rows for g in groups for rows in g.nonzero()[:, 0].split(_WINDOWS_AT_ONCE)]
        found = []
        for rows in filter(len, chunks):
            longest = self.size - self.body + int(counts[rows].max())
            found.append(encode(windows[rows, : max(2, longest)]))
        features = torch.cat(found)
        whole = features.new_zeros(len(windows), features.shape[1])
        return whole.index_copy_(0, torch.cat(chunks), features)
