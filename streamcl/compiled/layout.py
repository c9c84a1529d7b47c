"""What the fused loop sees: one word for each number and for each array's address."""

from functools import cache
from typing import Any, get_type_hints

from streamcl.rules.calibration import CalibrationState
from streamcl.rules.chances import ChanceState
from streamcl.rules.columns import ColumnState, ScaleState
from streamcl.rules.drift import LogState
from streamcl.rules.intervals import IntervalState
from streamcl.rules.memory import DrawState
from streamcl.rules.mixture import LinearState, MixtureState
from streamcl.rules.novelty import NoveltyState
from streamcl.rules.of_classes import ClassState
from streamcl.rules.prior import PriorState
from streamcl.rules.threshold import ThresholdState
from streamcl.rules.vocabulary import Found, VocabularyState
from streamcl.rules.weighing import WeighingState
from streamcl.rules.window import Search, WindowState

#: For each name, its first word and its kind: int, float, an array's dtype, or a rule's state.
Layout = dict[str, tuple[int, Any]]
#: The addresses of the network's parameters, in order, with those of any bins last.
TENSORS = "tensors"
#: Those that learning changes come first, since they are copied back after each call.
CHANGING = "samples credit steps size average_steps skipped is_crowded has_numbers".split()
_NAMES: dict[Any, str] = {
    int: " ".join(CHANGING)
    + """
        width used own taken given tokens slot_tokens granted most_tokens hidden rows lanes classes
        capacity can_grow quarantined key_width key_length key key_hashes starts answers
        pool wanted_buckets most_buckets
        gaps has_lists answer_width has_line bins pool_bins weighs place
        is_examined noted is_amount has_prior watches follows_drift unit flops_per_sample updates
        update_flops row_flops watching_flops earns generator next_uint32 next_double done best
    """,
    float: "rate head_rate decay span smoothing watching_share word_power",
    "float64": """
        row examined_row standardisation stored amounts shares outputs chances tally
        logits offsets factor usual_error noise
        fresh by_field line edges given_weights watched_weights
    """,
    "float32": """
        uses embedding embeddings scratch vector gradient strangeness inside ramps edge_sums limits
        slot_weights
    """,
    "int64": """
        places sorted_keys sorted_places lengths arrivals spent price slots candidates
        heads links newest_slots newest_seen purse errors owners survey_at
        suspected suspected_label suspected_guess permille review_at
    """,
    "int32": "labels class_sizes watched_labels guesses lists given_list watched_lists",
    "uint32": "arrived watched_arrivals",
    "uint8": "doubted keys token_fields",
    TENSORS: "weights averages moments variances counters",
    ColumnState: "columns targets",
    ScaleState: "scale",
    ThresholdState: "threshold",
    VocabularyState: "vocabulary",
    Found: "found",
    DrawState: "draws",
    PriorState: "prior",
    CalibrationState: "calibration",
    NoveltyState: "novelty",
    LogState: "log",
    WindowState: "window",
    Search: "search",
    LinearState: "linear",
    MixtureState: "mixture",
    ClassState: "of_classes",
    WeighingState: "weighing",
    ChanceState: "chance_evidence",
    IntervalState: "error_evidence",
}


def words_in(layout: Layout) -> int:
    return sum(words_in(layout_of(k)) if hasattr(k, "_fields") else 1 for _, k in layout.values())


@cache
def layout_of(state: type) -> Layout:
    hints = get_type_hints(state, include_extras=True)
    return _laid_out({name: getattr(h, "__metadata__", [h])[0] for name, h in hints.items()})


def _laid_out(kinds: dict[str, Any]) -> Layout:
    layout: Layout = {}
    for name, kind in kinds.items():
        layout[name] = words_in(layout), kind
    return layout


FIELDS = _laid_out({name: kind for kind, names in _NAMES.items() for name in names.split()})
WORDS, PLACES = words_in(FIELDS), {name: place for name, (place, _) in FIELDS.items()}
#: Ctrl-C is heard between calls, so one takes no more rows than this.
CHUNK_ROWS = 1024

#: What a call does. SPEND does the work that is due, and so does RESOLVED, once the host has looked
#: into a change of rule or made a survey. SHOW gives the quick readers a sample that the general
#: engine takes.
#: EXAMINE takes slots, and gives their embeddings and then their outputs.
#: BOUND is ANSWER for one number. It finds a coverage after the answer, and leaves a half width.
#: TEST_THEN_TRAIN is LEARN, which first leaves each sample's answer at the address `answers`.
ANSWER, LEARN, SPEND, RESOLVED, SHOW, EXAMINE, BOUND, TEST_THEN_TRAIN = range(8)
#: How it ends. With GENERAL, the next sample changes the state's structure or is not valid, and
#: nothing of it was taken. With RESOLVE, one of those two is due before an update.
DONE, GENERAL, RESOLVE, NOT_FINITE = range(4)
