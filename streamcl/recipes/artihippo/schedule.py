"""Each task's stages: buffering, the search for its path, and training along that path."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from streamcl.budget.ledger import Bill, Work
from streamcl.core.devices import download, upload
from streamcl.core.errors import InvalidValueError
from streamcl.core.state import Part, State
from streamcl.engine.byte_budget import ByteBudget, Reservation
from streamcl.engine.components import TrainContext
from streamcl.engine.model.optimizer import ADAM_FLOPS_PER_WEIGHT
from streamcl.engine.predictor import Predictor
from streamcl.engine.schedule import TaskIncremental, UpdateSchedule
from streamcl.memory.retrieval import FreshFirst
from streamcl.recipes.artihippo.bank import Bank
from streamcl.recipes.artihippo.buffer import TaskBuffer
from streamcl.recipes.artihippo.layers import PRETRAINED, Path
from streamcl.recipes.artihippo.plan import GrowthRules, Room, add_if_it_fits, plan_search
from streamcl.recipes.artihippo.prices import Prices
from streamcl.recipes.artihippo.router import Router
from streamcl.recipes.artihippo.routing import RoutedPredictor
from streamcl.recipes.artihippo.search import Search
from streamcl.recipes.artihippo.tasks import OpenTask, Task
from streamcl.samples.kind import Fields
from streamcl.samples.labels import Label, TaskIds

#: A task whose classes seldom repeat begins after this many samples for each validation slot.
LONGEST_WAIT = 4
#: The most of the free bytes that a task's candidates take. Classes need some.
CANDIDATE_SHARE = 0.9


class Grower(UpdateSchedule, TaskIncremental):
    """A task is buffered, searched for, trained, and at its end fixed for good.

    With neither `search` nor `path`, it is still being buffered.
    """

    memory: TaskBuffer
    catch_up = 3

    def __init__(self, bank: Bank, rules: GrowthRules, context: TrainContext) -> None:
        super().__init__(context)
        assert context.parts.segments
        self.bank, self.rules, self.segments = bank, rules, context.parts.segments
        self.finished: list[Task] = []
        self.open = OpenTask(bank.token_shape, self.trace.feature_width, rules.router)
        self.router = Router(self.trace.feature_width) if self.open.keeps_lengths else None
        self.task_id: Label | None = None
        self.search: Search | None = None
        self.path: Path | None = None
        self.reprice()

    @property
    def is_buffered(self) -> bool:
        """Whether it waits for `begin`."""
        if self.search or self.path or not self.open.counts.any():
            return False
        slots, held = self.rules.validation_samples, self.memory.held.size
        if self.rules.path != "search":
            return bool(self.open.samples >= 2 * slots)
        return held == slots or bool(held and self.open.samples >= LONGEST_WAIT * slots)

    def tasks(self) -> list[Task]:
        """The finished tasks, then the open one as it would be if it ended now."""
        return [*self.finished, self._as_task()]

    def tasks_with(self, tasks: TaskIds, arriving: Iterable[Label | None]) -> TaskIds:
        """It starts with the task that was open when the first of them was reserved."""
        for task in arriving:
            if not tasks:
                tasks = (self.task_id if self.open.samples else task,)
            if task == tasks[-1]:
                continue
            if task is not None and task in (*tasks, *(done.id for done in self.finished)):
                raise InvalidValueError(
                    f"task {task!r} is finished, and artihippo never changes a finished task; "
                    "give these samples a new task id"
                )
            tasks += (task,)
        return tasks

    def check_room(self, reservation: Reservation, byte_budget: ByteBudget) -> None:
        if ending := self._ending(reservation):
            minimum = self._min_with(
                self._reserved_nbytes(reservation, byte_budget), reservation, byte_budget
            )
            byte_budget.ledger.require(minimum, f"{len(self.finished) + len(ending) + 1} tasks")

    def on_sample(
        self, group: int, task: Label | None, byte_budget: ByteBudget, reservation: Reservation
    ) -> None:
        changes_id = self.open.samples and task != self.task_id
        ends = self.segments.opens_with(group, task) and bool(self.open.counts.any())
        if ends and not changes_id:  # With no id to follow, a segment goes on at the cap.
            nbytes = self.open.record_nbytes(task) + self._reserved_nbytes(reservation, byte_budget)
            ends = byte_budget.ledger.fits(self._min_with(nbytes, reservation, byte_budget))
        if changes_id or ends:
            self._close()
            byte_budget.make_room(byte_budget.footprint())
        if self.is_buffered:
            self._begin(
                float(byte_budget.ledger.rate(self.full_flops())),
                self._room(reservation, byte_budget),
            )
            byte_budget.ledger.hold(byte_budget.held())
        self.task_id = task
        self.open.samples += 1
        self.open.arrived[group] = True
        self.memory.holds_out = not (self.search or self.path)

    def due(self) -> Work | None:
        store, search = self.memory.store, self.search
        slots = self.open.wanted(store.labels, store.column("embedded"), self.trace.rows)
        if len(slots):
            run = partial(self._embed, slots)
        elif self.path:
            run = partial(self._train, self.path)
        elif not search:
            return None
        elif search.to_compare:
            run = partial(self._compare, search)
        else:
            run = partial(self._try if search.steps_done < search.steps else self._evolve, search)
        return Work(self.flops_to_change(), run)

    def full_flops(self) -> int:
        """An update that adapts every pretrained layer."""
        return self.path_prices.full

    def flops_to_change(self) -> int:
        """No piece of work costs more, and it never falls."""
        maximum = self.path_prices.maximum + self._router_flops(self.trace.rows)
        return maximum + FreshFirst.flops_per_slot * self.rules.buffer

    def predictor(self, task: Label | None) -> Predictor:
        return RoutedPredictor(
            self.weights, self.target, self.bank, self.tasks(), task, self.router
        )

    def tables(self) -> dict[str, Part]:
        return {"open_task": self.open} | ({"router": self.router} if self.router else {})

    def itemised(self, held: dict[str, int]) -> dict[str, int]:
        experts, notes = self.bank.nbytes, self.search.nbytes if self.search else 0
        records = sum(task.nbytes for task in self.finished)
        return held | {"weights": held["weights"] - experts, "adapters": experts + records + notes}

    def reprice(self) -> None:
        head_weights = self.network.head.weight.numel()
        self.path_prices = Prices(self.bank, self.rules, head_weights, ADAM_FLOPS_PER_WEIGHT)

    def state_dict(self) -> State:
        growth = {
            "bank": self.bank.structure(),
            "finished": {str(number): vars(task) for number, task in enumerate(self.finished)},
            "task_id": self.task_id,
            "search": self.search and asdict(self.search),
            "path": self.path,
        }
        return {"growth": growth}

    def load_state_dict(self, state: State) -> None:
        growth, device = state["growth"], self.network.device
        self.bank.rebuild(growth["bank"])
        self.finished = [Task.from_data(task, device) for task in growth["finished"].values()]
        self.task_id, self.path = growth["task_id"], growth["path"]
        self.search = growth["search"] and Search.from_data(growth["search"])
        self._follow_candidates()
        self.reprice()

    @property
    def _prompt(self) -> int | None:
        """The open task's, if it has one."""
        number = len(self.finished)
        return number if str(number) in self.bank.prompts.offsets else None

    def _ending(self, reservation: Reservation) -> TaskIds:
        """The tasks that a reserved id is yet to end, the open one first."""
        tasks, ended = reservation.tasks, {task.id for task in self.finished} - {None}
        start = max((place + 1 for place, task in enumerate(tasks) if task in ended), default=0)
        if self.task_id is not None and self.task_id in tasks:
            start = tasks.index(self.task_id)
        return tasks[start:-1]

    def _reserved_nbytes(self, reservation: Reservation, byte_budget: ByteBudget) -> int:
        """What ending those will add. A task with samples still to come may bring any class."""
        ending = self._ending(reservation)
        classes = (
            byte_budget.footprint(reservation).classes if ending and reservation.queued else None
        )
        return sum(self.open.record_nbytes(task, classes) for task in ending)

    def _min_with(
        self, nbytes: int, reservation: Reservation, byte_budget: ByteBudget
    ) -> dict[str, int]:
        minimum = byte_budget.min_nbytes(byte_budget.footprint(reservation))
        return minimum | {"adapters": minimum["adapters"] + nbytes}

    def _room(self, reservation: Reservation, byte_budget: ByteBudget) -> Room:
        ledger = byte_budget.ledger
        per_weight = 4 if "optimizer" in ledger.budget.exempt else 12
        if ledger.byte_cap is None:
            return Room(math.inf, per_weight)
        held = ledger.counted(
            byte_budget.nbytes_by_item(
                byte_budget.footprint(reservation), byte_budget.store.capacity
            )
        )
        records = self._reserved_nbytes(reservation, byte_budget) or self.open.record_nbytes(
            self.task_id
        )
        return Room(CANDIDATE_SHARE * (ledger.byte_cap - held - records), per_weight)

    def _close(self) -> None:
        task = self._as_task()
        self.bank.drop_candidates(but=task.path)
        self.bank.freeze()
        self.open.restart(was_first=not self.finished)
        self.finished.append(task)
        self.search = self.path = None
        self.network.head.weight.detach().zero_()
        self.memory.clear()
        self._follow_candidates()
        self.reprice()

    def _begin(self, rate: float, room: Room) -> None:
        """Make the task's candidates. `rate` is the FLOPs that a sample brings."""
        bank, rules, rng = self.bank, self.rules, self.rng
        if rules.prompts and room.take(bank.costs.width):
            bank.add_prompt(len(self.finished))
        if rules.path == "search":
            compares = rules.sampling == "prior" and bool(self.finished)
            prices = (
                self.full_flops(),
                self.path_prices.of_pass(bank.pretrained_path, self.memory.held.size),
            )
            flops = rules.search_samples * rate
            self.search = plan_search(bank, self._nearest(), compares, flops, prices, room, rng)
            if self.search and compares:
                tokens = self.open.first_tokens, self.open.pretrained_tokens
                self.search.compared(bank.pretrained_path, _cosines(*tokens), anchors=False)
        if not self.search:
            self.path = list(bank.pretrained_path)
            for block in range(len(self.path) if rules.path == "adapt" else 0):
                self.path[block] = add_if_it_fits(bank, block, PRETRAINED, room, rng) or PRETRAINED
        self._follow_candidates()

    def _as_task(self) -> Task:
        """Until a path has a score or an update, the centroids answer on pretrained features."""
        state, search, device = self.open, self.search, self.network.device
        classes = upload(np.flatnonzero(state.counts), device)
        centroids = normalize(state.sums[classes])
        tokens = (state.tokens if state.updates else state.pretrained_tokens).clone()
        path, lengths = self.bank.pretrained_path, None
        if self.router:
            lengths = state.means_of(np.flatnonzero(state.counts)).norm(dim=1, keepdim=True)
        task = Task(
            self.task_id,
            int(state.samples),
            path,
            self._prompt,
            classes,
            centroids,
            centroids,
            tokens,
            lengths,
        )
        rows = self.network.head.weight.detach()
        if search and search.paths:
            path = search.ranked(self.rules.tolerance)[0]
        elif self.path and rows.any():
            path = self.path
        else:
            return replace(task, head=centroids.clone())
        classes = rows.any(1).nonzero().flatten().clone()
        return replace(task, path=path, classes=classes, head=rows[classes])

    def _nearest(self) -> dict[int, Path]:
        """The finished tasks' paths, by the cosine of the mean centroids."""
        if not self.finished:
            return {}
        means = torch.stack([task.centroids.sum(0) for task in self.finished])
        order = np.argsort(_cosines(means, -self.open.sums.sum(0, keepdim=True)), kind="stable")
        return {number: self.finished[number].path for number in order.tolist()}

    @torch.no_grad()
    def _pass(self, fields: Fields, path: Path, prompt: int | None = None) -> tuple[Tensor, Tensor]:
        """The features and the mean tokens."""
        self.bank.select(path, prompt)
        with self.bank.recording() as tokens:
            return self.network.features(fields, training=False), tokens

    def _embed(self, slots: np.ndarray) -> Iterator[Bill]:
        store, path = self.memory.store, self.bank.pretrained_path
        flops = self.path_prices.of_pass(path, len(slots)) + self._router_flops(len(slots))
        yield Bill({"statistics": flops})
        features, tokens = self._pass(store.read(slots), path)
        self.open.observe_pretrained(features, store.labels[slots], tokens)
        if self.router:
            self.router.observe(normalize(features) - self.open.means_of(store.labels[slots]))
        store.column("embedded")[slots] = True

    def _router_flops(self, rows: int) -> int:
        return self.router.flops(rows) if self.router else 0

    def _compare(self, search: Search) -> Iterator[Bill]:
        task = self.finished[search.to_compare.pop(0)]
        yield Bill({"search": self.path_prices.of_pass(task.path, self.memory.held.size)})
        _, tokens = self._pass(self.memory.validation(), task.path, task.prompt)
        search.compared(task.path, _cosines(task.tokens, tokens))

    def _try(self, search: Search) -> Iterator[Bill]:
        yield from self.update_along(search.to_train(self.rng))
        search.steps_done += 1

    @torch.no_grad()
    def _evolve(self, search: Search) -> Iterator[Bill]:
        tolerance, held, head = self.rules.tolerance, self.memory.held, self.network.head
        if path := search.to_score(tolerance, self.rng):
            yield Bill({"search": self.path_prices.of_pass(path, held.size)})
            features, _ = self._pass(self.memory.validation(), path)
            labels = upload(held.labels.astype(np.int64), features.device)
            probabilities = head.padded(features, self.train_step.active(labels)).softmax(1)
            fitness = float(probabilities.gather(1, labels[:, None]).mean())
            search.scored(path, fitness, self.path_prices.of_path(path))
            return
        self.search, self.path = None, search.ranked(tolerance)[0]
        self.bank.drop_candidates(but=self.path)
        moments = self.train_step.optimizer.state_dict()
        self._follow_candidates()
        self.train_step.optimizer.load_state_dict(moments)
        self.memory.release(self.rng)

    def _train(self, path: Path) -> Iterator[Bill]:
        with self.bank.recording() as tokens:
            yield from self.update_along(path)
        self.open.observe_update(tokens)

    def update_along(self, path: Path) -> Iterator[Bill]:
        prompt = None if self.search else self._prompt
        self.bank.select(path, prompt)
        price = self.path_prices.of_step(path, prompt is not None) | self.train_step.prices.varying(
            0
        )
        price = {"search": sum(price.values())} if self.search else price
        return self.train_step.update(pricing=lambda *_: price)

    def _follow_candidates(self) -> None:
        """Those that a path does not run get no gradient, and so no step."""
        weights = self.network.named_parameters()
        self.train_step.train_also([name for name, weight in weights if weight.requires_grad])


def _cosines(first: Tensor, second: Tensor) -> list[float]:
    return download(cosine_similarity(first, second)).tolist()
