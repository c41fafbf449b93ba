"""A module for each loss family, whose `space(task)` gives its grid, hard bounds and default."""

import importlib
import pkgutil

from search_spaces.space import Axis, Choice, Family, Params, Space, Task

__all__ = ["Axis", "Choice", "Family", "Params", "Space", "Task", "names", "space_of"]


def names() -> list[str]:
    """Return the names of the shipped families, sorted."""
    modules = pkgutil.iter_modules([f"{directory}/families" for directory in __path__])
    return sorted(module.name for module in modules)


def space_of(name: str, task: Task) -> Space:
    """Return the search space of the shipped family `name`."""
    space: Space = importlib.import_module(f"{__name__}.families.{name}").space(task)
    return space
