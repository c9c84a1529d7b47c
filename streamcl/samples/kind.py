"""What a kind of input must say. The engine never asks which kind it holds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn.functional import normalize

from streamcl.core.errors import InvalidValueError
from streamcl.core.shape import Shape
from streamcl.core.state import Part
from streamcl.core.torch_private import without_autocast
from streamcl.networks.binned import Rebinning
from streamcl.networks.builtin import Size
from streamcl.networks.catalog import Backbone
from streamcl.networks.trace import Trace, pool_features
from streamcl.rules.vocabulary import Found
from streamcl.samples.frames import from_frame
from streamcl.samples.key_names import KeyNames
from streamcl.samples.labels import Label
from streamcl.samples.line import Line
from streamcl.samples.vocabulary import Vocabulary

#: The field that holds a sample's input. A kind of target may add others.
INPUTS = "inputs"
#: In training, the field that says which rows are in their first replay.
FRESH = "fresh"
#: Likewise, where samples have weights: each row's, relative to the usual one.
WEIGHTS = "weights"
#: A batch, by field.
Fields = Mapping[str, Tensor]


class Encoded(NamedTuple):
    """A sample that has been read. An unjoined one lacks fields or a group."""

    fields: dict[str, np.ndarray]
    #: What the memory balances on.
    group: Label | None
    task: Label | None = None
    #: Whether it was too long, and lost a part.
    cut: bool = False
    #: The user's, packed.
    key: bytes = b""
    #: The classes that it has beside its group, for a target with an `index_field`.
    more: tuple[Label, ...] = ()
    #: For a learner that keeps its inputs: what `KeptKind.source` gave.
    source: bytes = b""
    #: A dict's keys.
    names: tuple[Any, ...] = ()
    weight: float = 1.0


class InputKind(ABC):
    """The class reads inputs before there is a network. An instance serves one network."""

    #: As data sets and messages call it, and one of them.
    name: ClassVar[str]
    noun: ClassVar[str]
    dtype: torch.dtype
    #: What a checkpoint stores, where the backbone alone does not tell the kind.
    variant: ClassVar[str | None] = None
    augments: ClassVar[bool] = False
    compresses: ClassVar[bool] = False
    #: Whether every batch has one shape, as CUDA graphs need.
    fixed_shapes: ClassVar[bool] = True
    #: Whether `observe` keeps statistics, which `refresh` then hands to the network.
    observes: ClassVar[bool] = False
    #: A replayed batch is one of this many, which are drawn together and sorted by `lengths`.
    buckets: ClassVar[int] = 1
    #: Whether a pass is so cheap that weighing thousands of slots for its batch would outlast it.
    has_cheap_passes: ClassVar[bool] = False
    #: Whether an input is made of fields, which an explanation can exchange.
    has_fields: ClassVar[bool] = False
    #: Whether a label's own name can be read as an input.
    has_words: ClassVar[bool] = False
    #: Whether an input that is smaller than its slot is padded, and not resized.
    pads: ClassVar[bool] = False
    #: Why `as_read` does not give what a user could have given; None where it does.
    lost: ClassVar[str | None] = "it keeps their tokens alone"
    #: For a sparse kind: a linear model on its tokens, whose outputs are added to the head's.
    vocabulary: Vocabulary | None = None
    #: For a kind of dicts.
    key_names: KeyNames | None = None
    #: Whether a survey of the stored samples tells how to read them; and its linear path, if any.
    is_surveyed: ClassVar[bool] = False
    line: Line | None = None
    #: Whether the network that it serves spends no time on padding.
    skips_padding = False

    def __init__(self, backbone: Backbone, shape: Shape, device: torch.device) -> None:
        #: The network's input.
        self.shape = shape
        self.device = device
        #: Saved and counted: the first with the network's weights, and the second on their own.
        self.buffers: dict[str, Tensor] = {}
        self.tables: dict[str, Part] = {}
        #: What it stores beside `INPUTS`.
        self.fields: dict[str, tuple[torch.dtype, Shape]] = {}

    @staticmethod
    @abstractmethod
    def recognises(x: object) -> bool:
        """Whether it is meant as this kind. It may still be malformed."""

    @staticmethod
    @abstractmethod
    def read(x: object, backbone: Backbone) -> tuple[np.ndarray, bool]:
        """Check one input. Returns its values, and whether they were cut."""

    @staticmethod
    def rows(xs: Iterable[Any]) -> Iterable[Any]:
        """The samples in a collection of them, which may be a frame."""
        return from_frame(xs, of_text=False)

    @staticmethod
    def size_for(first: np.ndarray, max_features: int | None) -> Size:
        """The network's input, where the first sample decides it."""
        return len(first), 1

    @staticmethod
    def bins_for(values: np.ndarray) -> int:
        """The pool of bins that samples like this one would fill."""
        return 0

    @staticmethod
    def names_in(x: object) -> tuple[Any, ...]:
        """For the `key_names`, of an input that `read` has accepted."""
        return ()

    @staticmethod
    @abstractmethod
    def trace(backbone: Backbone, size: Size, rows: int) -> Trace: ...

    @abstractmethod
    def describe(self, shape: Shape) -> str:
        """Samples in slots of this shape, in words."""

    @abstractmethod
    def prediction_rows(self) -> int:
        """On a CPU, a larger batch falls out of the cache."""

    @abstractmethod
    def prepare(self, batch: Tensor) -> Tensor:
        """What the backbone takes."""

    @abstractmethod
    def card(self) -> dict[str, Any]:
        """What an export must say of its input."""

    def onnx_examples(self) -> dict[str, tuple[Tensor, int]]:
        """An exported graph's inputs by name, each with how many of its leading axes may vary."""
        raise NotImplementedError

    def from_onnx(self, *given: Tensor) -> Tensor:
        """`prepare` for those inputs."""
        return self.prepare(*given)

    def of_words(self, words: str) -> np.ndarray:
        """For a kind that `has_words`: what `read` gives for them."""
        raise NotImplementedError

    def generate(self, backbone: Any, inputs: list[np.ndarray]) -> list[str]:
        """The answers, for a kind that goes with a generative target."""
        raise NotImplementedError

    def slot_shape(self, values: np.ndarray) -> Shape:
        """The slot that these need. It refuses values that do not suit this network."""
        return self.shape

    def is_brief(self, values: np.ndarray) -> bool:
        """Whether an encoder in int8 takes much less time for several such inputs together."""
        return False

    def arrival_flops(self, values: np.ndarray) -> int:
        """The price of `observe`."""
        return 0

    def observe(self, sample: Encoded) -> dict[str, np.ndarray]:
        """The fields to store, for a sample that is being learned."""
        return sample.fields

    def as_read(self, stored: np.ndarray) -> np.ndarray:
        """What `read` would give, for an input that is stored like this."""
        return stored

    def fields_of(self, x: object, values: np.ndarray) -> list[Any]:
        """For a kind that `has_fields`, as are the next four: their names in an input."""
        raise NotImplementedError

    def fields_among(self, inputs: list[np.ndarray]) -> list[Any]:
        """The names that it can tell, in inputs that have been read."""
        raise NotImplementedError

    def owners(self, names: Sequence[Any], own: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """From an input to the place of each value's field, or -1. `own` has just these fields."""
        raise NotImplementedError

    def named_numbers(self, columns: np.ndarray) -> dict[str, float]:
        """For a kind with `key_names`: one row of `columns_of`, by the names that it knows."""
        raise NotImplementedError

    def example(self) -> Any:
        """An input with the usual fields, and no one sample's values; None where there are none."""
        return None

    def blank(self, values: np.ndarray) -> np.ndarray:
        """An input like this one, with every field missing."""
        raise NotImplementedError

    def from_columns(self, stored: np.ndarray) -> np.ndarray:
        """As `as_read`, for the values after the `frozen_values`. Those are then missing."""
        return self.as_read(stored)

    def columns_of(self, batch: Tensor) -> Tensor:
        """For a kind that `observes`: the values that it keeps statistics of, a row for each."""
        raise NotImplementedError

    def erase(self, kept: np.ndarray) -> bool:
        """Likewise: drop any single value not among these. Returns whether there was one."""
        raise NotImplementedError

    def survey(
        self, rows: np.ndarray, targets: np.ndarray | None, is_fair: np.ndarray | None = None
    ) -> Rebinning | None:
        """For a kind that `is_surveyed`, as are the next four. A wild target is NaN."""
        raise NotImplementedError

    def survey_flops(self, rows: int) -> int:
        raise NotImplementedError

    def erase_edges(self, kept: np.ndarray) -> Rebinning | None:
        raise NotImplementedError

    def begin_surveys(self, with_line: bool) -> None:
        raise NotImplementedError

    def along_line(self, batch: Tensor) -> Tensor:
        """The `line`'s part of each answer, as a column."""
        raise NotImplementedError

    def growing_columns(self) -> np.ndarray:
        """The places among the `embeddings` of those that only grow, as a time does."""
        return np.zeros(0, np.int64)

    def check_question(self, names: tuple[Any, ...]) -> bool:
        """Whether it knows any of these keys. It refuses a question whose key seems renamed."""
        return True

    def taken_columns(self) -> int:
        """For a kind whose columns come with the samples."""
        return 0

    def outgrown_by(self, values: np.ndarray) -> int:
        """The width that the stream calls for, now that it has observed these; or 0."""
        return 0

    def withdraw(self, batch: Fields) -> None:  # noqa: B027
        """For a kind with a `vocabulary`: these stored samples are being forgotten."""

    def count_tokens(self, values: np.ndarray) -> int:
        """How many keys this input will show the `vocabulary`."""
        return 0

    def most_tokens(self) -> int:
        """In any stored sample."""
        return 0

    def found(self, batch: Tensor) -> Found | None:
        """A batch's tokens in the `vocabulary`. It may read the device."""
        return None

    def with_tokens(self, embeddings: np.ndarray, batch: Tensor) -> np.ndarray:
        """With what `embeddings` left out. It may overwrite them."""
        return embeddings

    def traced_outputs(self, classes: int, *given: Tensor) -> Tensor | None:
        """The `vocabulary`'s, from an exported graph's inputs."""
        return None

    def refresh(self) -> None:  # noqa: B027
        """Called only with an update, so that predictions hold between them."""

    def reduced(self, values: np.ndarray) -> np.ndarray:
        """For prediction. Those of one shape are batched together."""
        return values

    def shrunk(self, x: Any) -> Any:
        """An input that learns the same as `x`, and may take less room in a journal."""
        return x

    def collated(self, batch: Fields) -> Fields:
        """The batch as it is run, without the padding that none of its rows needs."""
        return batch

    def lengths(self, batch: Fields) -> Tensor:
        """For a kind with `buckets`."""
        raise NotImplementedError

    def adopt(self, trace: Trace) -> None:  # noqa: B027
        """Told its network's trace, before any batch."""

    def priced(self, trace: Trace, batch: Fields) -> Trace:
        """`trace` is for the longest inputs, and a collated batch pays for its own length."""
        return trace.at(batch[INPUTS].shape[1])

    def flops(self, trace: Trace, batch: np.ndarray) -> int:
        """Of the forward pass on a batch that is on the host."""
        fields = {} if self.fixed_shapes else self.collated({INPUTS: torch.tensor(batch)})
        return (self.priced(trace, fields) if fields else trace).forward_flops_of(len(batch))

    def longest(self, trace: Trace) -> Trace:
        """The most that a batch of the samples so far can cost."""
        return trace

    def typical(self, trace: Trace) -> Trace:
        """What a budget in updates is priced at."""
        return trace

    @classmethod
    def require_images(cls, method: str) -> None:
        if not cls.augments:
            raise InvalidValueError(f"{method} takes images, not {cls.variant or cls.name}")

    @property
    def frozen_values(self) -> int | None:
        """How many of a sample's first values a frozen backbone takes; None for all."""
        return 0 if self.observes else None

    def count_columns(self, feature_width: int) -> int:
        """How many of these features are a table's columns."""
        return feature_width * self.observes

    def column_features(self, raw: Tensor, network: Callable[[Tensor], Tensor]) -> Tensor:
        """Those columns, from the values after the `frozen_values`."""
        return network(raw)

    def traced_parts(self, backbone: nn.Module, *given: Tensor) -> tuple[Tensor, Tensor] | None:
        """For export, where a sample has both: its frozen features, and its columns."""
        return None

    def features(self, backbone: nn.Module, batch: Fields) -> Tensor:
        with without_autocast():  # Inputs are prepared in fp32.
            prepared = self.prepare(batch[INPUTS])
        return pool_features(backbone(prepared), len(prepared))

    def embeddings(self, batch: Fields, features: Tensor) -> Tensor:
        """The vectors between which distances are measured."""
        return normalize(features)

    def similarities(self, distances: np.ndarray) -> np.ndarray:
        """From distances between `embeddings`: here, the cosine."""
        return 1 - distances**2 / 2

    def _rows_for(self, values: int, on_cpu: int, elsewhere: int) -> int:
        return max(1, (on_cpu if self.device.type == "cpu" else elsewhere) // values)


class KeptKind(InputKind, ABC):
    """Its inputs can be packed into bytes, and so be kept beside an encoder's features."""

    @staticmethod
    def source(x: object) -> bytes:
        """What `read` loses of an input that it has accepted."""
        return b""

    def packed(self, sample: Encoded) -> bytes:
        return sample.source

    @staticmethod
    @abstractmethod
    def unpacked(packed: bytes) -> Any:
        """In a form that `read` takes."""

    @abstractmethod
    def batch_of(self, packed: Sequence[bytes]) -> np.ndarray:
        """As `features` takes them."""

    def excerpts(self, packed: Sequence[bytes], rng: Generator) -> np.ndarray:
        """A batch to train on, in which each row takes one pass."""
        return self.batch_of(packed)

    def for_adapters(self, backbone: Backbone, shape: Shape) -> tuple[InputKind, "KeptKind"]:
        """The kinds of its `excerpts`, and of whole inputs, for adapters that take this shape."""
        raise NotImplementedError

    @staticmethod
    def prose(x: Any, backbone: Backbone) -> str:
        """What a text encoder would read of an input that `read` has accepted."""
        return ""
