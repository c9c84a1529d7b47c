"""Continual learning from a stream, inside an enforced budget of FLOPs and bytes.

The names in `__all__` are the public interface, with `streamcl.parts`. The rest is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from streamcl.budget.ledger import Usage
from streamcl.budget.spec import Budget
from streamcl.core.errors import BudgetError, CheckpointError, DivergedError, DownloadError
from streamcl.core.prompt import Prompt
from streamcl.core.version import VERSION

if TYPE_CHECKING:
    from streamcl.experiment.evaluating import evaluate
    from streamcl.learner.factory import create, load
    from streamcl.learner.neighbours import Neighbour
    from streamcl.learner.public import Learner
    from streamcl.live.kafka import KafkaSource
    from streamcl.live.pool import Pool
    from streamcl.live.redis import RedisSource
    from streamcl.live.runner import Runner, serve_metrics
    from streamcl.parts import register
    from streamcl.recipes.registry import methods
    from streamcl.river_classifier import RiverClassifier, RiverRegressor
    from streamcl.sklearn_estimators import SklearnClassifier, SklearnRegressor
    from streamcl.testing.contract import check_method

__version__ = VERSION
__all__ = [
    "Budget",
    "BudgetError",
    "CheckpointError",
    "DivergedError",
    "DownloadError",
    "KafkaSource",
    "Learner",
    "Neighbour",
    "Pool",
    "Prompt",
    "RedisSource",
    "RiverClassifier",
    "RiverRegressor",
    "Runner",
    "SklearnClassifier",
    "SklearnRegressor",
    "Usage",
    "check_method",
    "create",
    "evaluate",
    "load",
    "methods",
    "register",
    "serve_metrics",
]

# These need torch, which takes seconds to import.
_LAZY = {
    "KafkaSource": "live.kafka",
    "Learner": "learner.public",
    "Neighbour": "learner.neighbours",
    "Pool": "live.pool",
    "RedisSource": "live.redis",
    "RiverClassifier": "river_classifier",
    "RiverRegressor": "river_classifier",
    "Runner": "live.runner",
    "SklearnClassifier": "sklearn_estimators",
    "SklearnRegressor": "sklearn_estimators",
    "check_method": "testing.contract",
    "create": "learner.factory",
    "evaluate": "experiment.evaluating",
    "load": "learner.factory",
    "methods": "recipes.registry",
    "register": "parts",
    "serve_metrics": "live.runner",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'streamcl' has no attribute {name!r}")
    return getattr(import_module(f"streamcl.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
