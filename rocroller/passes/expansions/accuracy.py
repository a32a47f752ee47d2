"""Which values need all the accuracy of their type."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rocroller.ir import ops
from rocroller.ir.dtypes import FLOATS, NARROW_FLOATS, float8_e8m0fnu
from rocroller.ir.nodes import Node


class Accuracy(enum.Enum):
    FULL = enum.auto()  # functions within 4 ULP; division and square roots correctly rounded
    REDUCED = enum.auto()  # float32 within 2**-16 relative, and results below 2**-126 may be zero


_MOVES = frozenset({ops.VIEW, ops.TO_SHARED, ops.FROM_SHARED, ops.FILL_PADDING, ops.LOOK_UP})
# The slightest error in an operand of these can change the result entirely.
_SENSITIVE = frozenset(
    """bitcast floor ceil trunc rint sign heaviside floor_divide remainder fmod nextafter spacing sin cos tan power
    float_power""".split()  # noqa: SIM905
)


def needing_full_accuracy(nodes: Sequence[Node]) -> set[Node]:
    """The values that can reach memory, a product, a condition or an integer other than through a narrow float."""
    sources: defaultdict[Node | None, list[Node]] = defaultdict(list)
    for node in nodes:
        for value, its_sources in _flows(node):
            sources[value] += its_sources
    needed: set[Node] = set()
    pending = sources[None]
    while pending:
        if (value := pending.pop()) not in needed:
            needed.add(value)
            pending += sources.get(value, ())
    return needed


def _flows(node: Node) -> Iterator[tuple[Node | None, Sequence[Node]]]:
    """Pairs of a value and those that must be as accurate as it is. Those paired with None always must be."""
    op = node.op
    if node.regions:
        yield from _flows_through_regions(node)
    elif op is ops.DOT:
        yield None, node.args[:2]
        yield node, node.args[2:]
    elif op in _MOVES or (op.arity and node.dtype in FLOATS and not _is_sensitive(node)):
        if not (op is ops.CAST and node.dtype in NARROW_FLOATS):
            yield node, node.args
    else:
        yield None, node.args


def _is_sensitive(node: Node) -> bool:
    if node.dtype == float8_e8m0fnu:  # it has codes where reduced results may be zero
        return True
    if node.op.name == "power" and node.args[1].op is ops.CONSTANT:
        return not abs(node.args[1].attrs["value"]) <= 4
    return node.op.name in _SENSITIVE


def _flows_through_regions(node: Node) -> Iterator[tuple[Node | None, Sequence[Node]]]:
    """Operands and yields end with one value for each result. Any before those are conditions."""
    count = len(node.results)
    feeds = [region.yields for region in node.regions] + ([] if node.op is ops.BRANCH else [node.args])
    for place, result in enumerate(node.results):
        its_sources = [values[place - count] for values in feeds]
        for value in (result, *node.regions[0].params[place::count]):
            yield value, its_sources
