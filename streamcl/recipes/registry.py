"""Every method by name: the built-in ones, and those that users have registered."""

from streamcl.core.plugins import load_entry_points
from streamcl.recipes.catalog import ADAPTIVE, METHODS, module
from streamcl.recipes.recipe import Recipe

#: Ends the name of the recipe that a user's method stands for on a picked backbone.
ON_ADAPTERS = " with adapters"
RECIPES: dict[str, Recipe] = {name: module(home).RECIPES[name] for name, home in METHODS.items()}
RECIPES[ADAPTIVE] = module("adaptive.recipe").RECIPE


def methods() -> list[str]:
    """The names that `create` accepts."""
    load_entry_points()
    return [name for name in RECIPES if name != ADAPTIVE and not name.endswith(ON_ADAPTERS)]
