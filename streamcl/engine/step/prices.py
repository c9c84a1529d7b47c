"""What one update costs at each freeze depth, item by item."""

from streamcl.budget.ledger import Items
from streamcl.engine.components import TrainContext
from streamcl.engine.interfaces import Teacher
from streamcl.engine.model.copies import ModelEma
from streamcl.engine.model.optimizer import Optimizer
from streamcl.memory.retrieval import POOL_BATCHES
from streamcl.networks.trace import Trace
from streamcl.rules.memory import POOL_SLOTS
from streamcl.rules.prior import SETTLE_FLOPS
from streamcl.samples.kind import Fields
from streamcl.samples.vocabulary import FLOPS_PER_WEIGHT


class UpdatePrices:
    """Made again whenever the head grows. What varies with the memory is added when asked for."""

    def __init__(
        self, context: TrainContext, optimizer: Optimizer, average: ModelEma | None
    ) -> None:
        self.parts, self.store, self.trace = (
            context.parts,
            context.memory.store,
            context.weights.network.trace,
        )
        self.inputs = context.weights.network.inputs
        self.teacher = (
            context.parts.objective if isinstance(context.parts.objective, Teacher) else None
        )
        #: Whether a monitor follows the features of each batch.
        self.moves, self.has_prior = not self.inputs.observes, context.prior == "stream"
        self.pooled = max(POOL_SLOTS, POOL_BATCHES * self.trace.rows)
        self.head = context.weights.network.head
        self._known: tuple[object, int] = None, 0
        depths = range(len(self.trace.backward_by_depth))
        self.by_depth = [self._fixed(depth, optimizer, average) for depth in depths]
        self.flops_by_depth = [sum(price.values()) for price in self.by_depth]

    @property
    def teacher_passes(self) -> int:
        return self.teacher.passes if self.teacher else 0

    def maximum(self, depth: int) -> int:
        dense, tokens = self._dense_maximum(depth), self.inputs.most_tokens()
        return dense + self.of_tokens(self.trace.rows * tokens) if tokens else dense

    def of_tokens(self, tokens: int) -> int:
        return FLOPS_PER_WEIGHT * tokens * self.head.classes

    def _dense_maximum(self, depth: int) -> int:
        if (longest := self.inputs.longest(self.trace)) is not self.trace:
            return sum(self._at(depth, longest).values())
        store = self.store
        # Every sample asks, and little that the answer rests on ever changes.
        state = min(store.size, self.pooled), store.generation, self.teacher_passes
        if state != self._known[0]:
            self._known = state, sum(self.varying(self.by_depth[0]["forward"]).values())
        return self.flops_by_depth[depth] + self._known[1]

    def of(self, depth: int, fields: Fields) -> dict[str, int]:
        return self._at(depth, self.inputs.priced(self.trace, fields))

    def at_full_length(self) -> Items:
        """With nothing frozen."""
        return self.by_depth[0] | self.varying(self.by_depth[0]["forward"])

    def typical(self) -> int:
        """With nothing frozen."""
        usual = self.inputs.typical(self.trace)
        return self.maximum(0) if usual is self.trace else sum(self._at(0, usual).values())

    def _at(self, depth: int, real: Trace) -> dict[str, int]:
        """`by_depth` is for the longest inputs."""
        price, longest = dict(self.by_depth[depth]), self.trace
        price["forward"] -= longest.forward_flops - real.forward_flops
        price["backward"] -= longest.backward_by_depth[depth] - real.backward_by_depth[depth]
        return price | self.varying(price["forward"])

    def varying(self, forward_flops: int) -> dict[str, int]:
        parts, store, rows = self.parts, self.store, self.trace.rows
        replayed = parts.selector.candidates if parts.selector else rows - parts.stream_rows
        return {
            "retrieval": parts.retriever.flops(store, rows) + replayed * store.decoding_flops,
            "teacher": self.teacher_passes * forward_flops,
        }

    def _fixed(self, depth: int, optimizer: Optimizer, average: ModelEma | None) -> dict[str, int]:
        parts, trace, weights = self.parts, self.trace, optimizer.parameters
        head, rows = [name for name in weights if name.startswith("head.")], trace.rows
        head_flops = 2 * rows * sum(weights[name].numel() for name in head if name != "head.bias")
        live = [f"backbone.{name}" for block in trace.blocks[depth:] for name in block.parameters]
        probes = parts.probe.flops(depth) if parts.probe else 0
        if parts.freezer:
            # The gradient at the features and its squared norm, then each live block's.
            signal_flops = head_flops + 2 * rows * trace.feature_width
            live_weights = sum(weights[name].numel() for name in live)
            probes += signal_flops + 2 * live_weights + parts.freezer.flops()
        selector, objective = parts.selector, parts.objective
        class_rows = len(weights["head.weight"])
        return {
            "forward": trace.forward_flops + head_flops,
            "backward": trace.backward_by_depth[depth] + head_flops * (2 if live else 1),
            "optimizer": sum(map(optimizer.flops, live + head)),
            "weight_average": average.flops if average else 0,
            "probes": probes,
            "trials": selector.flops(trace, weights, parts.stream_rows) if selector else 0,
            "watching": 2 * rows**2 * trace.feature_width if parts.monitoring and self.moves else 0,
            "statistics": parts.readout.flops(rows, class_rows)
            + (objective.flops(rows, class_rows) if objective else 0)
            + SETTLE_FLOPS * class_rows * self.has_prior,
            "adapters": parts.adapter.flops(set(live)) if parts.adapter else 0,
        }
