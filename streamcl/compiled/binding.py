"""Pointing the compiled code at an engine's arrays, and carrying its counters there and back."""

import ctypes
from functools import cache
from typing import Any

import numpy as np
import torch

from streamcl.budget.ledger import FLOP_ITEMS
from streamcl.compiled.kernels.error_log import DETECTOR_VALUES
from streamcl.compiled.kernels.native import LANES
from streamcl.compiled.kernels.numerics import padded
from streamcl.compiled.layout import ARRAYS, BANKS, CHANGING, FLOATS, PLACES, TABLED_USES
from streamcl.compiled.workspace import Workspace
from streamcl.engine.monitor.calibration import DISTRUST, FACTORS
from streamcl.engine.recent.of_classes import SHARES
from streamcl.engine.recent.of_numbers import FADINGS
from streamcl.memory.store import ARRIVED, KEY, POOL_SLOTS, QUARANTINED
from streamcl.samples.features import FIELDS
from streamcl.samples.keys import MAX_KEY_NBYTES
from streamcl.samples.kind import INPUTS
from streamcl.samples.numbers import VALUE
from streamcl.samples.sparse import SLOT_SHARE, TOKEN

#: As `ENTRY`, with a word for each field.
WIDE_ENTRY = np.dtype([("key", "i8"), ("value", "f8"), ("kind", "i8"), ("field", "i8")])
_padded = padded.py_func
_DRAWS = {
    "bounded": "random_bounded_uint64",
    "exponentials": "random_standard_exponential_fill",
    "uniform": "random_standard_uniform",
}


class Binding:
    """It holds every array whose address it has given out, so none of those can be freed."""

    def __init__(self, engine: Any, most_given: int) -> None:
        self.engine, self.most_given = engine, most_given
        self.table = np.zeros(len(PLACES), np.int64)
        self.address, self.words = self.table.ctypes.data, memoryview(self.table)  # type: ignore[arg-type]
        self.held: dict[str, np.ndarray] = {}
        self._changing = self.table[: len(CHANGING)]
        self._bind_inputs()
        self._bind_memory()
        self._bind_network()
        self._bind_watching()
        self._bind_readers()
        self._allocate()

    def load(self) -> None:
        """Whatever the engine holds as plain numbers."""
        engine, ledger = self.engine, self.engine.ledger
        step, vocabulary = engine.schedule.train_step, engine.inputs.vocabulary
        self.held["spent"][:] = list(ledger.flops_by_item.values())
        self.set(
            samples=ledger.samples,
            credit=int(ledger.credit * self["unit"]),
            steps=ledger.steps_by_depth[0],
            size=engine.memory.store.size,
            average_steps=step.average.steps,
            skipped=engine.weights.skipped_in_a_row,
            is_crowded=bool(vocabulary and vocabulary.is_crowded),
            has_numbers=bool(vocabulary and vocabulary.has_numbers),
        )

    def save(self) -> None:
        """The way back. It may be done twice, should an interrupt cut it short."""
        engine = self.engine
        samples, credit, steps, size, average_steps, skipped, *flags = self._changing.tolist()
        engine.ledger.set_totals(samples, credit, steps, self.held["spent"].tolist())
        engine.memory.store.size, engine.weights.skipped_in_a_row = size, skipped
        engine.schedule.train_step.average.steps = average_steps
        if self._log:
            self._log.detectors = None
        if vocabulary := engine.inputs.vocabulary:
            vocabulary.is_crowded, vocabulary.has_numbers = map(bool, flags)

    def __getitem__(self, name: str) -> int:
        return self.words[PLACES[name]]

    def set(self, **values: Any) -> None:
        for name, value in values.items():
            if name in ARRAYS:
                self._point(name, value.detach().numpy() if torch.is_tensor(value) else value)
            else:
                (self.table.view(np.float64) if name in FLOATS else self.table)[PLACES[name]] = (
                    value
                )

    def _point(self, name: str, array: np.ndarray) -> None:
        dtype = np.uint8 if array.dtype.kind in "bS" else array.dtype.type
        if not (array.flags.c_contiguous and dtype is getattr(np, ARRAYS[name])):
            raise TypeError(f"{name} is not one block of {ARRAYS[name]}")
        self.held[name], self.words[PLACES[name]] = array, array.ctypes.data

    def _take(self, part: object, prefix: str = "", names: str = "", **renamed: str) -> None:
        own = {prefix + name: name for name in names.split()}
        self.set(**{name: getattr(part, theirs) for name, theirs in (own | renamed).items()})

    def _bind_inputs(self) -> None:
        inputs, target, prior = self.engine.inputs, self.engine.target, self.engine.schedule.prior
        columns, vocabulary = inputs.columns, inputs.vocabulary
        self._take(columns, "", "width counts means squares first healed", column_samples="samples")
        self.set(standardisation=inputs.standardisation, used=columns.width)
        if vocabulary:
            order = (keys := columns.keys[: columns.taken]).argsort()
            self.set(sorted_keys=keys[order], sorted_places=order, own=len(columns.keys))
            self.set(used=len(keys), taken=len(keys), word_power=inputs.word_power)
            self._take(inputs.held, "", "granted", lengths="counts")
            self._take(vocabulary, "token_", "keys counts squares fields weights")
            self._take(
                vocabulary, "", "largest gains gain_squares wanted_buckets buckets most_buckets"
            )
            most = max(1, SLOT_SHARE * vocabulary.max_nbytes / TOKEN.itemsize)
            self.set(vocabulary=vocabulary.weights.shape[1], most_tokens=int(min(most, 2**40)))
        if target.has_amounts:
            self.set(is_amount=1, zeros=target.scale.zeros)
            self._take(target.running, "target_", "counts means squares first healed samples")
            self._take(target.scale, "scale_", "mean spread reach")
        if prior:
            self.set(has_prior=1, offsets=prior.offsets, growth=prior.growth)
            self._take(prior, "prior_", "counts first last times biases information predictions")

    def _bind_memory(self) -> None:
        engine, store, retriever = (
            self.engine,
            self.engine.memory.store,
            self.engine.parts.retriever,
        )
        self._take(store, "", "capacity arrivals class_sizes key_width")
        names = {
            "labels": "label",
            "uses": "uses",
            "arrived": ARRIVED,
            "doubted": QUARANTINED,
            "keys": KEY,
        }
        self.set(
            **{ours: store.columns[name] for ours, name in names.items() if name in store.columns}
        )
        self.set(
            stored=store.fields[INPUTS],
            **{"amounts": store.fields[VALUE]} if self["is_amount"] else {},
        )
        self._take(retriever, "", "balance freshness")
        self.set(
            slot_tokens=(store.shape.height - self["width"]) // 2,
            can_grow=engine.ledger.byte_cap is None,
            pool=retriever.pool_size(2**62, engine.network.trace.rows),
            by_uses=np.arange(1.0, TABLED_USES + 1) ** retriever.freshness,
            generator=engine.rng.bit_generator.ctypes.bit_generator.value,
            **_draws(),
        )

    def _bind_network(self) -> None:
        engine, step, budget = (
            self.engine,
            self.engine.schedule.train_step,
            self.engine.ledger.budget,
        )
        optimizer, rows, head = step.optimizer, engine.network.trace.rows, engine.network.head
        averages = dict(step.average.network.named_parameters())
        for name, tensors in zip(
            ("weights", "averages", "moments", "variances", "counters"),
            (optimizer.parameters, averages, optimizer.means, optimizer.squares, optimizer.steps),
            strict=True,
        ):
            arrays = {f"{name} {n}": tensors[n].detach().numpy() for n in averages}
            assert all(array.flags.c_contiguous for array in arrays.values())
            addresses = np.array([array.ctypes.data for array in arrays.values()])
            self.held |= arrays | {name: addresses}
            self.words[PLACES[name]] = addresses.ctypes.data
        self._take(step.average, "", "decay span")
        if objective := engine.parts.objective:
            self._take(objective, "", "shares smoothing")
        updates, unit = (budget.updates_per_sample or 0).as_integer_ratio()
        self.set(
            rows=rows,
            lanes=_padded(rows),
            hidden=head.weight.shape[1],
            classes=head.classes,
            rate=optimizer.rates.adam,
            head_rate=optimizer.rates.head or optimizer.rates.adam,
            price=np.array([step.prices.by_depth[0].get(item, 0) for item in FLOP_ITEMS]),
            update_flops=step.prices.flops_by_depth[0],
            row_flops=engine.schedule.stored.flops(1),
            flops_per_sample=budget.flops_per_sample or 0,
            updates=updates,
            unit=unit,
        )

    def _bind_watching(self) -> None:
        self._log = None
        if not (monitor := self.engine.monitor):
            return
        newest, novelty = monitor.newest, monitor.novelty
        self._take(newest, "", "purse usual_error errors", newest_slots="slots", newest_seen="seen")
        self._take(monitor.calibration, "", "losses factor observed")
        self._take(novelty, "", "scores scored", class_counts="counts", class_means="means")
        self.set(
            watches=1,
            noted=len(newest.slots),
            kept_scores=len(novelty.scores),
            watching_share=monitor.options.share,
            watching_flops=self["row_flops"] + monitor.flops(),
            factors=np.append(FACTORS, np.zeros(LANES)),
            distrust=DISTRUST,
        )
        if drift := monitor.drift:
            self._log = log = drift.error_log
            self.set(
                follows_drift=1, entries=len(log.labels), logged=log.logged, patience=log.patience
            )
            self._take(log, "log_", "labels guesses arrivals")
            self._take(drift.state, "suspected_", "label guess", suspected="start")
            self._take(drift.state, "", "permille review_at")

    def _bind_readers(self) -> None:
        if not (mixture := self.engine.schedule.mixture):
            return
        self._take(mixture.window, "window_", "embeddings labels keys amounts size used")
        self._take(mixture.window, "", "muted order metric")
        self._take(
            mixture,
            "",
            "curvature lag behind length seen linear delayed evens",
            mixture_weights="weights",
        )
        own = (
            "noise"
            if self["is_amount"]
            else "returns served lead has_come biases information predictions"
        )
        self._take(mixture, "", own)
        self.set(
            window=len(mixture.window.labels),
            readers=len(mixture.start),
            linear_values=mixture.linear.size,
            fadings=np.concatenate(FADINGS if self["is_amount"] else list(SHARES.values())),
        )

    def _allocate(self) -> None:
        width, lanes, window = self["width"], self["lanes"], _padded(self["window"])
        hidden, classes, given = _padded(self["hidden"]), self["classes"] + 2, self.most_given
        widest, tokens = max(hidden, _padded(self["used"])), self["rows"] * self["slot_tokens"]
        sizes = {
            "row examined_row": width + 2 * given,
            "embedding query": width,
            "embeddings": width * max(1, self["noted"]),
            "scratch": lanes * (widest + 9 * hidden + classes + 2),
            "gradient": widest * max(lanes, hidden, classes),
            "vector": 2 * hidden,
            "outputs chances trusted_sizes": classes,
            "tally": 2 * classes,
            "banks": 3 * BANKS * classes,
            "logits": lanes * classes,
            "readings": max(2, self["readers"]) * classes,
            "system": FIELDS + LANES,
            "splits": 4 * self["entries"] + 4,
            "hits": self["entries"] + 1,
            "slots": lanes,
            "waits": self["pool"],
            "candidates": max(POOL_SLOTS, 21 * self["pool"], classes) + 1,
            "trusted": self["capacity"] + 1,
            "marks": 8 * self["pool"],
            "heads": len(self.held.get("token_keys", ())),
            "found_samples found_rows found_amounts links": max(tokens, given),
            "distances closeness sums pulls": window,
            "votes": 3 * window,
            "roots": width * window,
        }
        self.workspace = Workspace(
            self.table, {n: size for names, size in sizes.items() for n in names.split()}
        )
        lasting = {
            "places": given,
            "detectors": DETECTOR_VALUES * classes,
            "key": MAX_KEY_NBYTES + 1,
            "spent": len(FLOP_ITEMS),
        }
        self.set(**{name: np.zeros(size, ARRAYS[name]) for name, size in lasting.items()})
        self.entries = np.zeros(given, WIDE_ENTRY)
        self.set(entry_keys=self.entries.view(np.int64), entry_values=self.entries.view(np.float64))


@cache
def _draws() -> dict[str, int | None]:
    """numpy's own samplers, so that a seed gives the general engine's batches."""
    library = ctypes.CDLL(np.random._generator.__file__)
    return {
        ours: ctypes.cast(library[name], ctypes.c_void_p).value for ours, name in _DRAWS.items()
    }
