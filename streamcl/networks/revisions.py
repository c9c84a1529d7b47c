"""The commits of the default models, so that one seed gives the same learner in a year."""

from typing import Any

_REVISIONS = {
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": (
        "e8f8c211226b894fcb81acc59f3b34ba3efd5f42"
    ),
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "google/flan-t5-small": "0fc9ddf78a1e988dac52e2dac162b0ede4fd74ab",
}


def pinned(name: str) -> dict[str, Any]:
    """For the hub's calls."""
    return {"revision": _REVISIONS[name]} if name in _REVISIONS else {}
