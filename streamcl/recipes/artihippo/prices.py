"""What each piece of a task's work costs, with a head of a given size."""

import math
from collections.abc import Sequence

from streamcl.recipes.artihippo.bank import Bank
from streamcl.recipes.artihippo.costs import Use
from streamcl.recipes.artihippo.layers import PRETRAINED, Path
from streamcl.recipes.artihippo.plan import GrowthRules


class Prices:
    """Made again whenever the head grows or a task ends."""

    def __init__(self, bank: Bank, rules: GrowthRules, head_weights: int, per_weight: int) -> None:
        """`per_weight` is the optimizer's FLOPs."""
        self.bank, self.head_weights, self.per_weight = bank, head_weights, per_weight
        blocks, rows = range(len(bank.layers)), bank.costs.trace.rows
        pairs, layers = (sum(bank.size(b, parent) for b in blocks) for parent in (PRETRAINED, None))
        weights = pairs + bank.costs.width * rules.prompts
        #: An update that adapts every pretrained layer.
        self.full = sum(self._step([Use(1, True) for _ in blocks], rules.prompts, weights).values())

        longest = [Use(updates, True) for updates in bank.max_updates()]
        step_flops = sum(self._step(longest, rules.prompts, weights + layers).values())
        step_flops += rows * sum(block.layer for block in bank.costs.blocks)
        #: No update or pass costs more.
        self.maximum = max(step_flops, self._pass(longest, rules.held_slots))

    def of_step(self, path: Path, prompted: bool) -> dict[str, int]:
        weights = self._added(path) + self.bank.costs.width * prompted
        return self._step(self.bank.uses(path), prompted, weights)

    def of_pass(self, path: Path, rows: int) -> int:
        return self._pass(self.bank.uses(path), rows)

    def of_path(self, path: Path) -> tuple[int, int]:
        """One image's FLOPs, then the weights that it adds."""
        return self.bank.costs.forward(self.bank.uses(path), 1), self._added(path)

    def _added(self, path: Path) -> int:
        return sum(weight.numel() for weight in self.bank.candidate_weights(path))

    def _pass(self, uses: Sequence[Use | None], rows: int) -> int:
        """With the head or the centroids after it, and the tokens' mean or cosine."""
        reading_flops = 2 * rows * self.head_weights + 6 * math.prod(self.bank.token_shape)
        return self.bank.costs.forward(uses, rows) + reading_flops

    def _step(self, uses: Sequence[Use | None], prompted: bool, weights: int) -> dict[str, int]:
        costs, rows = self.bank.costs, self.bank.costs.trace.rows
        head_flops = 2 * rows * self.head_weights
        backward_flops = costs.backward(uses, prompted, rows)
        return {
            "forward": costs.forward(uses, rows) + head_flops,
            "backward": backward_flops + head_flops * (2 if backward_flops else 1),
            "optimizer": self.per_weight * (weights + self.head_weights),
            "statistics": 3 * math.prod(self.bank.token_shape),
        }
