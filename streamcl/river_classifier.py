"""A learner behind River's interfaces."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from river import base
from torch import nn

from streamcl.budget.spec import BudgetLike
from streamcl.core.devices import unpickled_device
from streamcl.learner.checkpoint import from_bytes, to_bytes
from streamcl.learner.factory import create
from streamcl.learner.migrations import migrate_river_model
from streamcl.learner.public import Learner, session_of
from streamcl.learner.session import Session
from streamcl.learner.state import restore


class _Wrapped:
    _target: ClassVar[str]

    def __init__(
        self,
        method: str = "default",
        backbone: str | nn.Module | None = None,
        budget: BudgetLike = None,
        image_size: int | None = None,
        max_features: int | None = None,
        max_tokens: int | None = None,
        settings: Mapping[str, Any] | None = None,
        seed: int | None = 0,
        device: str = "auto",
        freeze_depth: int | None = None,
        horizon: int | None = 1,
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
        self._learner = create(
            method,
            backbone=backbone,
            budget=budget,
            image_size=image_size,
            max_features=max_features,
            max_tokens=max_tokens,
            settings=settings,
            seed=seed or 0,
            device=device,
            freeze_depth=freeze_depth,
            target=self._target,
            text_fields=text_fields,
        )
        session = session_of(self._learner)
        # The default must not refuse a method that has no use for one.
        if horizon is not None and (horizon != 1 or session.state.config.takes_a_horizon):
            session.set_horizon(horizon)

    @property
    def learner(self) -> Learner:
        """For its `usage`, or to `save` it."""
        return self._learner

    def learn_one(self, x: Any, y: Any, w: float = 1.0) -> None:
        """As `Learner.learn_one`, with `w` as the weight."""
        self._learner.learn_one(_unwrapped(x), y, weight=None if w == 1 else w)

    @property
    def _raw_memory_usage(self) -> int:
        """River's own count cannot see inside tensors."""
        usage = self._learner.usage
        return usage.nbytes + sum(usage.exempt_nbytes_by_item.values())

    def __getstate__(self) -> dict[str, Any]:
        """As a checkpoint, which is the same bytes for the same state, and outlives a release."""
        with (session := session_of(self._learner)).turn:
            return vars(self) | {"_learner": to_bytes({"learner": session.state.snapshot()})}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrate_river_model(state))
        module = self.backbone if isinstance(self.backbone, nn.Module) else None
        saved = from_bytes(state["_learner"])["learner"]
        self._learner = Learner(Session(restore(saved, unpickled_device(self.device), module)))


class RiverClassifier(_Wrapped, base.Classifier):
    """A River classifier over feature dicts, which learns within a budget.

    The arguments are those of `streamcl.create`, without `target`, and the `horizon` is 1 unless
    you give another. `x` may also be an image, a text or a vector, or a dict whose only value is an
    image.
    """

    _target = "class"

    def predict_proba_one(self, x: Any, **kwargs: Any) -> dict[Any, float]:
        """A probability for each label seen so far."""
        return self._learner.predict_proba_one(_unwrapped(x))

    def predict_one(self, x: Any, **kwargs: Any) -> Any:
        """The likeliest label, or None before any learning."""
        return self._learner.predict_one(_unwrapped(x))

    @property
    def _multiclass(self) -> bool:
        return True


class RiverRegressor(_Wrapped, base.Regressor):
    """Like `RiverClassifier`, for targets that are numbers."""

    _target = "number"

    def predict_one(self, x: Any) -> float:
        """0 before any learning, as River's own regressors give."""
        return self._learner.predict_one(_unwrapped(x)) or 0.0


def _unwrapped(x: Any) -> Any:
    if isinstance(x, dict | Mapping) and len(x) == 1:
        (value,) = x.values()
        is_array = isinstance(value, np.ndarray | torch.Tensor) and value.ndim > 1
        if is_array or isinstance(value, Image.Image):
            return value
    return x
