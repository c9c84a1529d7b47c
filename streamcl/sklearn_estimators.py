"""A learner behind scikit-learn's interfaces."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import _safe_indexing, check_consistent_length
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
from torch import nn

from streamcl.budget.spec import Budget, BudgetLike
from streamcl.core.errors import InvalidValueError
from streamcl.learner.factory import create
from streamcl.learner.public import Learner
from streamcl.samples.labels import as_label
from streamcl.samples.weights import as_weights

#: With no budget given, `fit` takes about so many updates on a small table, within this rate.
FIT_UPDATES, MAX_RATE = 1000, 8


class _Estimator(BaseEstimator):
    _target: ClassVar[str]
    learner_: Learner

    def __init__(
        self,
        method: str = "default",
        *,
        backbone: str | nn.Module | None = None,
        budget: BudgetLike = None,
        image_size: int | None = None,
        max_features: int | None = None,
        max_tokens: int | None = None,
        settings: Mapping[str, Any] | None = None,
        seed: int = 0,
        device: str = "auto",
        freeze_depth: int | None = None,
        horizon: int | None = None,
        text_fields: Sequence[str] | None = None,
    ) -> None:
        self.method = method
        self.backbone = backbone
        self.budget = budget
        self.image_size = image_size
        self.max_features = max_features
        self.max_tokens = max_tokens
        self.settings = settings
        self.seed = seed
        self.device = device
        self.freeze_depth = freeze_depth
        self.horizon = horizon
        self.text_fields = text_fields

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        inputs = tags.input_tags
        inputs.allow_nan = inputs.sparse = inputs.string = inputs.dict = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "learner_")

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Teach a new learner the samples: in a random order or, with a `horizon`, in theirs."""
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        xs, ys, weights = self._read(X, y, sample_weight, reset=True)
        if not self.horizon:
            order = np.random.default_rng(self.seed).permutation(len(ys))
            xs, ys, weights = _safe_indexing(xs, order), ys[order], weights[order]
        rate = Fraction(min(4 * MAX_RATE, 4 * FIT_UPDATES // len(ys)), 4)
        is_small = self._is_table(xs) and rate > Fraction(1, 4) and self.method == "default"
        budget = Budget(updates_per_sample=str(rate)) if is_small else None
        return self._learn(self._created(budget), xs, ys, weights)

    def _go_on(self, xs: Any, ys: Any, weights: Any) -> Self:
        is_new = not self.__sklearn_is_fitted__()
        read = self._read(xs, ys, weights, reset=is_new)
        return self._learn(self._created(None) if is_new else self.learner_, *read)

    def _created(self, usual_budget: Budget | None) -> Learner:
        options = self.get_params(deep=False) | {"budget": self.budget or usual_budget}
        return create(**options, target=self._target)

    def _learn(self, learner: Learner, xs: Any, ys: np.ndarray, weights: np.ndarray) -> Self:
        if not weights.any():
            raise InvalidValueError("every sample's weight is zero")
        learner.learn_many(xs, ys.tolist(), weights=weights)
        self.learner_ = learner
        return self

    def _read(self, xs: Any, ys: Any, weights: Any, reset: bool) -> tuple[Any, ...]:
        if ys is None:
            raise InvalidValueError("it requires y to be passed, but the target y is None")
        ys = self._targets(validate_data(self, y=column_or_1d(ys, warn=True), reset=False))
        weights = np.ones(len(ys)) if weights is None else np.asarray(weights)
        if weights.ndim > 1:
            raise InvalidValueError("sample_weight must have one dimension")
        weights = as_weights(np.broadcast_to(weights, ys.shape).tolist())
        check_consistent_length(xs := self._inputs(xs, reset), ys)
        return xs, ys, weights

    def _targets(self, ys: np.ndarray) -> np.ndarray:
        return ys.astype(float)

    def _asked(self, xs: Any) -> Any:
        check_is_fitted(self)
        return self._inputs(xs, reset=False)

    def _inputs(self, xs: Any, reset: bool) -> Any:
        """In the form that the first ones had, so that an array may stand for a frame."""
        if _are_objects(xs):
            return xs.tolist() if hasattr(xs, "tolist") else list(xs)
        if is_frame := any(isinstance(name, str) for name in getattr(xs, "columns", ())):
            validate_data(self, xs, reset=reset, skip_check_array=True)
        else:
            checks = {"accept_sparse": "csr", "ensure_all_finite": "allow-nan", "dtype": None}
            xs = validate_data(self, xs, reset=reset, **checks)
        if reset:
            self.is_sparse_ = sparse.issparse(xs)
            is_plain = self.is_sparse_ or (not is_frame and xs.dtype.kind in "biuf")
            self.keys_ = None if is_plain else list(xs.columns if is_frame else range(xs.shape[1]))
        if self.is_sparse_:
            return sparse.csr_array(xs)
        if is_frame and self.keys_ == list(xs.columns):
            return xs
        rows = xs.toarray() if sparse.issparse(xs) else np.asarray(xs)
        if self.keys_ is None:
            return rows.astype(float)
        return [dict(zip(self.keys_, row, strict=True)) for row in rows.tolist()]

    def _is_table(self, xs: Any) -> bool:
        is_list = isinstance(xs, list)
        return not self.text_fields and (not is_list or isinstance(xs[0], Mapping))


class SklearnClassifier(ClassifierMixin, _Estimator):
    """A scikit-learn classifier. The arguments are those of `streamcl.create`, without `target`.

    `X` is an array, a frame or a sparse matrix, in which NaN is a missing value; or a list of
    texts, dicts or images. Once it is fitted, `learner_` is the learner.
    """

    _target = "class"
    classes_: np.ndarray

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Go on learning, in the order given. `classes` are optional, and new ones may come."""
        self._go_on(X, y, sample_weight)
        if classes is not None:
            self.classes_ = np.union1d(self.classes_, classes)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """A row for each sample, and a column for each of `classes_`."""
        xs, labels = self._asked(X), list(map(as_label, self.classes_))
        rows = self.learner_.predict_proba_many(xs)
        found = [[row.get(label, 0.0) for label in labels] for row in rows]
        return np.array(found).reshape(len(rows), len(labels))

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest of `classes_` for each sample."""
        places = self.predict_proba(X).argmax(1)
        return self.classes_[places]

    def _targets(self, ys: np.ndarray) -> np.ndarray:
        check_classification_targets(ys)
        return ys

    def _learn(self, learner: Learner, xs: Any, ys: np.ndarray, weights: np.ndarray) -> Self:
        super()._learn(learner, xs, ys, weights)
        self.classes_ = np.union1d(getattr(self, "classes_", ys[:0]), ys)
        return self


class SklearnRegressor(RegressorMixin, _Estimator):
    """Like `SklearnClassifier`, for targets that are numbers."""

    _target = "number"

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Go on learning, in the order given."""
        return self._go_on(X, y, sample_weight)

    def predict(self, X: Any) -> np.ndarray:
        """A number for each sample."""
        xs = self._asked(X)
        return np.array(self.learner_.predict_many(xs), float)


def _are_objects(xs: Any) -> bool:
    """Whether they are texts, dicts or images, and no rows of a table."""
    dimensions = getattr(xs, "ndim", 1 if isinstance(xs, Sequence) else None)
    if sparse.issparse(xs) or isinstance(xs, str) or dimensions not in (1, 4) or not len(xs):
        return False
    first = next(iter(xs))
    return isinstance(first, str | Mapping) or np.ndim(first) > 1
