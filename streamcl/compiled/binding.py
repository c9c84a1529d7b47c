"""Pointing the compiled code at an engine's arrays, and carrying its counters there and back."""

import ctypes
from typing import Any

import numpy as np
import torch

from streamcl.budget.ledger import FLOP_ITEMS
from streamcl.compiled.kernels.numerics import padded
from streamcl.compiled.layout import (
    CHANGING,
    CHUNK_ROWS,
    FIELDS,
    PLACES,
    TENSORS,
    WORDS,
    Layout,
    layout_of,
)
from streamcl.compiled.workspace import Room, Workspace
from streamcl.memory.store import ARRIVED, KEY, QUARANTINED, WEIGHT
from streamcl.rules.memory import POOL_SLOTS
from streamcl.rules.threshold import MAX_LABELS
from streamcl.rules.vocabulary import Found
from streamcl.samples.bins import MAX_VALUES
from streamcl.samples.kind import INPUTS
from streamcl.samples.label_lists import INDICES
from streamcl.samples.numbers import VALUE
from streamcl.samples.sparse import SLOT_SHARE, TOKEN


class Binding:
    """It holds every array whose address it has given out, so none of those can be freed."""

    def __init__(self, engine: Any, most_given: int) -> None:
        self.engine, self.most_given = engine, most_given
        self.table = np.zeros(WORDS, np.int64)
        self.address, self.words = self.table.ctypes.data, memoryview(self.table)  # type: ignore[arg-type]
        self.held: dict[str, Any] = {}
        self.workspace = Workspace(self.table)
        self.spare = self.workspace.spare
        self._changing = self.table[: len(CHANGING)]
        self._bind_inputs()
        self._bind_memory()
        self._bind_network()
        self._bind_watching()
        self._allocate()
        self._bind_readers()

    def load(self) -> None:
        """Whatever the engine holds as plain numbers."""
        engine, ledger = self.engine, self.engine.ledger
        step, vocabulary = engine.schedule.train_step, engine.inputs.vocabulary
        store = engine.memory.store
        self.count_bins()
        self.held["spent"][:] = list(ledger.flops_by_item.values())
        self.set(
            samples=ledger.samples,
            credit=int(ledger.credit * self["unit"]),
            steps=ledger.steps_by_depth[0],
            size=store.size,
            quarantined=store.column(QUARANTINED).sum() if self["follows_drift"] else 0,
            is_examined=0,
            average_steps=step.average.steps,
            skipped=engine.weights.skipped_in_a_row,
            is_crowded=bool(vocabulary and vocabulary.is_crowded),
            has_numbers=bool(vocabulary and vocabulary.has_numbers),
        )

    def count_bins(self) -> None:
        self.words[PLACES["bins"]] = bins.used if (bins := self.engine.inputs.bins) else 0

    def save(self) -> None:
        """The way back. It may be done twice, should an interrupt cut it short."""
        engine = self.engine
        samples, credit, steps, size, average_steps, skipped, *flags = self._changing.tolist()
        engine.ledger.set_totals(samples, credit, steps, self.held["spent"].tolist())
        engine.memory.store.size, engine.weights.skipped_in_a_row = size, skipped
        engine.schedule.train_step.average.steps = average_steps
        if vocabulary := engine.inputs.vocabulary:
            vocabulary.is_crowded, vocabulary.has_numbers = map(bool, flags)

    def __getitem__(self, name: str) -> int:
        return self.words[PLACES[name]]

    def set(self, **values: Any) -> None:
        self.held |= values
        self._write(0, FIELDS, values)

    def _write(self, start: int, layout: Layout, values: dict[str, Any]) -> None:
        for name, value in values.items():
            place, kind = start + layout[name][0], layout[name][1]
            if kind in (int, float):
                self.table.view(kind)[place] = value
            elif not isinstance(kind, str):
                self._write(place, layout_of(kind), value._asdict())
            elif isinstance(value, Room):
                _require(name, value.dtype, kind)
                self.workspace.places.append(place)
                self.workspace.offsets.append(value.offset)
            else:
                array = value.detach().numpy() if torch.is_tensor(value) else value
                _require(name, array.flags.c_contiguous and array.dtype, kind)
                self.words[place] = array.ctypes.data

    def _take(self, part: object, prefix: str = "", names: str = "", **renamed: str) -> None:
        own = {prefix + name: name for name in names.split()}
        self.set(**{name: getattr(part, theirs) for name, theirs in (own | renamed).items()})

    def _bind_inputs(self) -> None:
        inputs, target, prior = self.engine.inputs, self.engine.target, self.engine.schedule.prior
        columns, vocabulary = inputs.columns, inputs.vocabulary
        self.set(columns=columns.state(self.spare), width=columns.width, used=columns.width)
        self.set(standardisation=inputs.standardisation, limits=inputs.limits.table)
        self.set(survey_at=self.engine.schedule.survey.due_at)
        if bins := inputs.bins:
            self.set(edges=bins.table, owners=bins.owners, pool_bins=len(bins.owners))
        if inputs.line:
            self.set(has_line=1, line=inputs.line.table)
        if vocabulary:
            order = (keys := columns.keys[: columns.taken]).argsort()
            self.set(sorted_keys=keys[order], sorted_places=order, own=len(columns.keys))
            self.set(used=len(keys), taken=len(keys), word_power=inputs.word_power)
            self._take(inputs.held, "", "granted", lengths="counts")
            self._take(vocabulary, "", "wanted_buckets most_buckets")
            most = max(1, SLOT_SHARE * vocabulary.max_nbytes / TOKEN.itemsize)
            self.set(vocabulary=vocabulary.state(), most_tokens=int(min(most, 2**40)))
            self.set(heads=self.spare(len(vocabulary.keys), np.int64))
            self.set(by_field=self.spare(len(vocabulary.gains), np.float64))
        if scale := target.scale_state():
            self.set(is_amount=1, scale=scale, targets=target.running.state(self.spare))
        classes, threshold = self.engine.network.head.classes, target.threshold_state()
        self.set(has_lists=bool(threshold), answer_width=max(0, classes - bool(threshold)))
        if threshold:
            self.set(threshold=threshold, given_list=np.zeros(MAX_LABELS, np.int32))
            self.set(lists=self.engine.memory.store.fields[INDICES])
        if prior:
            self.set(has_prior=1, prior=prior.state(self.spare))
        self.set(offsets=prior.offsets if prior else np.zeros(classes))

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
            "slot_weights": WEIGHT,
        }
        self.set(
            **{ours: store.columns[name] for ours, name in names.items() if name in store.columns}
        )
        self.set(
            stored=store.fields[INPUTS],
            **{"amounts": store.fields[VALUE]} if self["is_amount"] else {},
        )
        weighing = engine.memory.weighing
        self.set(weighs=weighing.is_on, weighing=weighing.state())
        self.set(given_weights=np.ones(CHUNK_ROWS if weighing.is_on else 1))
        rows, generator = engine.network.trace.rows, engine.rng.bit_generator.ctypes
        self.set(
            slot_tokens=(store.shape.height - self["width"]) // 2,
            can_grow=engine.ledger.byte_cap is None,
            pool=retriever.pool_size(2**62, rows),
            draws=retriever.state(store, rows, self.spare),
            generator=generator.state_address,
            next_uint32=ctypes.cast(generator.next_uint32, ctypes.c_void_p).value,
            next_double=ctypes.cast(generator.next_double, ctypes.c_void_p).value,
        )

    def _bind_network(self) -> None:
        engine, step, budget = (
            self.engine,
            self.engine.schedule.train_step,
            self.engine.ledger.budget,
        )
        optimizer, rows, head = step.optimizer, engine.network.trace.rows, engine.network.head
        named = step.average.network.named_parameters()
        averages = dict(sorted(named, key=lambda own: own[0].endswith((".bin_weight", ".gain"))))
        for name, tensors in zip(
            ("weights", "averages", "moments", "variances", "counters"),
            (optimizer.parameters, averages, optimizer.means, optimizer.squares, optimizer.steps),
            strict=True,
        ):
            arrays = {f"{name} {n}": tensors[n].detach().numpy() for n in averages}
            assert all(array.flags.c_contiguous for array in arrays.values())
            addresses = np.array([array.ctypes.data for array in arrays.values()])
            self.held |= arrays
            self.set(**{name: addresses})
        self._take(step.average, "", "decay span")
        if objective := engine.parts.objective:
            self._take(objective, "", "shares smoothing")
        updates, unit = (budget.updates_per_sample or 0).as_integer_ratio()
        self.set(
            rows=rows,
            lanes=padded(rows),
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
        monitor = self.engine.monitor
        self.set(factor=monitor.calibration.factor if monitor else np.ones(1))
        if not monitor:
            return
        newest = monitor.newest
        self._take(newest, "", "purse usual_error errors", newest_slots="slots", newest_seen="seen")
        self.set(
            watches=1,
            noted=len(newest.slots),
            calibration=monitor.calibration.state(self["classes"], self.spare),
            novelty=monitor.novelty.state(),
            watching_share=monitor.options.share,
            watching_flops=self["row_flops"] + monitor.flops(),
        )
        if self["is_amount"]:
            self.set(error_evidence=monitor.evidence.state(self.spare))
        else:
            self.set(chance_evidence=monitor.evidence.state(self["classes"], self.spare))
        if drift := monitor.drift:
            self.set(follows_drift=1, log=drift.error_log.state(self["noted"], self.spare))
            self._take(drift.state, "suspected_", "label guess", suspected="start")
            self._take(drift.state, "", "permille review_at")

    def _bind_readers(self) -> None:
        if not (mixture := self.engine.schedule.mixture):
            return
        states = mixture.states(self["classes"], self.spare)
        self.set(**dict(zip(("mixture", "linear", "window", "search"), states, strict=True)))
        if self["is_amount"]:
            self.set(noise=mixture.noise)
        else:
            said = {name: self.held[name] for name in ("outputs", "factor", "offsets")}
            self.set(of_classes=mixture.class_state(self["classes"], self.spare, **said))

    def _allocate(self) -> None:
        width, lanes, noted, given = self["width"], self["lanes"], self["noted"], self.most_given
        hidden, classes = padded(self["hidden"]), self["classes"] + 2
        widest = max(hidden, padded(self["used"]))
        tokens = max(self["rows"] * self["slot_tokens"], given)
        sizes = {
            "row examined_row": width + 2 * given,
            "embedding inside": width,
            "ramps": lanes * self["pool_bins"],
            "edge_sums": MAX_VALUES * hidden,
            "embeddings": width * noted,
            "scratch": lanes * (widest + 9 * hidden + classes + 2),
            "gradient": max(widest * max(lanes, hidden, classes), hidden * self["pool_bins"]),
            "vector": 2 * hidden,
            "outputs chances": classes,
            "tally": 2 * classes,
            "logits": noted * classes,
            "watched_labels watched_arrivals watched_weights guesses strangeness": noted,
            "watched_lists": noted * MAX_LABELS,
            "slots fresh": lanes,
            "candidates": POOL_SLOTS + 1,
            "links token_fields": tokens,
        }
        for names, size in sizes.items():
            self.set(**{name: self.spare(size, FIELDS[name][1]) for name in names.split()})
        self.set(found=Found(*(self.spare(tokens, kind) for _, kind in layout_of(Found).values())))
        self.set(places=np.zeros(given, np.int64), spent=np.zeros(len(FLOP_ITEMS), np.int64))


def _require(name: str, dtype: Any, kind: str) -> None:
    """Truth values and keys count as bytes."""
    found = dtype is not False and ("uint8" if np.dtype(dtype).kind in "bS" else np.dtype(dtype))
    if found != ("int64" if kind == TENSORS else kind):
        raise TypeError(f"{name} is not one block of {kind}")
