"""Arguments and results are trees: tuples, named tuples, lists and dicts, with anything else as a leaf."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from typing import Any

from rocroller.ir.errors import describe
from rocroller.ir.limits import MOST_NESTING

DICTS: tuple[type[dict[Any, Any]], ...] = (dict, getattr(builtins, "frozendict", dict))


def branches_of(tree: Any) -> list[tuple[Any, Any]] | None:
    """Each child with its index or key; None for a leaf."""
    if isinstance(tree, DICTS):
        return list(tree.items())
    return list(enumerate(tree)) if isinstance(tree, (tuple, list)) else None


def like(tree: Any, children: Sequence[Any]) -> Any:
    """A container of the same sort, with other children."""
    if isinstance(tree, DICTS):
        return (dict if isinstance(tree, dict) else DICTS[-1])(zip(tree, children, strict=True))
    if hasattr(tree, "_make"):
        return tree._make(children)
    return tuple(children) if isinstance(tree, tuple) else list(children)


def map_leaves(change: Callable[[Any], Any], tree: Any, depth: int = 0) -> Any:
    if (branches := branches_of(tree)) is None:
        return change(tree)
    require_depth(depth)
    return like(tree, [map_leaves(change, child, depth + 1) for _, child in branches])


def leaves_of(tree: Any, depth: int = 0) -> list[Any]:
    if (branches := branches_of(tree)) is None:
        return [tree]
    require_depth(depth)
    return [leaf for _, child in branches for leaf in leaves_of(child, depth + 1)]


def require_depth(depth: int) -> None:
    if depth > MOST_NESTING:
        raise ValueError(describe(f"An argument or a result holds itself, or nests more than {MOST_NESTING} deep."))
