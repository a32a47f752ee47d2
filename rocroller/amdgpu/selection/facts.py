"""What selection needs to know of a lane program's values: their uses, whether lanes agree on them, their range."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from rocroller.amdgpu.virtual import ONES
from rocroller.ir import dtypes, ops
from rocroller.ir.nodes import Node, Region

_VARYING = frozenset({ops.WORKITEM_ID, ops.MMA, ops.SHUFFLE, ops.SHUFFLE_XOR, ops.SHARED_LOAD, ops.GLOBAL_ATOMIC})
_ONLY_MOVE_BITS = frozenset({ops.PARAMETER, ops.CONSTANT, ops.ARGUMENT, ops.BITCAST, ops.WHERE})
_EXTREMES = frozenset({ops.MINIMUM, ops.MAXIMUM, ops.FMIN, ops.FMAX})
_MOST_STEPS_BACK = 12


def _all_bits_up_to(a: int, b: int) -> int:
    return (1 << max(a, b).bit_length()) - 1


# The largest result, given the largest operands, none of which is negative.
_LARGEST: dict[ops.Op, Callable[[int, int], int]] = {
    ops.ADD: int.__add__,
    ops.MULTIPLY: int.__mul__,
    ops.AND: min,
    ops.OR: _all_bits_up_to,
    ops.XOR: _all_bits_up_to,
    ops.SHIFT_LEFT: lambda a, b: a << min(b, 32),
}


def word_count(node: Node) -> int:
    count = node.shape[0] if node.shape else node.dtype.itemsize + 3 >> 2
    assert isinstance(count, int)
    return count


def constant_of(node: Node) -> int | None:
    """The value of an integer constant."""
    return int(node.attrs["value"]) if node.op is ops.CONSTANT else None


class Facts:
    def __init__(self, body: Region, workgroup: int) -> None:
        self.workgroup = workgroup
        self.sources: dict[Node, tuple[Node, ...]] = {}  # of each carried value and each result of a branch
        self.uses: Counter[Node] = Counter()
        self._inner: set[Node] = set()  # operands of the same operation, in the same region
        self._uniform: dict[Node, bool] = {}
        self._largest: dict[Node, int] = {}
        self._survey(body)

    def _survey(self, region: Region) -> None:
        used, extremes = list(region.yields), set()
        for node in region.body:
            used += node.args
            if node.op in _EXTREMES:
                self._inner.update([arg for arg in node.args if arg.op is node.op and arg in extremes])
                extremes.add(node)
            if not node.regions:
                continue
            for inner in node.regions:
                self._survey(inner)
            if node.op is ops.WHILE:
                sources = list(zip(node.args[1:], node.regions[0].yields[1:], strict=True))
                self.sources.update(zip(node.regions[0].params, sources, strict=True))
            else:
                sources = list(zip(*(arm.yields for arm in node.regions), strict=True))
            self.sources.update(zip(node.results, sources, strict=True))
        self.uses.update(used)

    def is_subtree(self, node: Node) -> bool:
        """Whether a minimum or a maximum only serves another of its kind."""
        return node in self._inner and self.uses[node] == 1

    def is_uniform(self, root: Node) -> bool:
        """Whether a value belongs in scalar registers: nothing that differs by lane, and no float arithmetic, reaches
        it. A carried value is assumed to until that is disproved."""
        known, seen, pending = self._uniform, {root}, [root]
        while pending:
            node = pending.pop()
            if known.get(node):
                continue
            is_computed_float = node.op not in _ONLY_MOVE_BITS and node.dtype in dtypes.FLOATS
            if node in known or node.op in _VARYING or node.shape or is_computed_float:
                known[root] = False
                return False
            for source in self.sources.get(node, node.args):
                if source not in seen:
                    seen.add(source)
                    pending.append(source)
        known.update(dict.fromkeys(seen, True))
        return True

    def largest(self, node: Node, steps: int = _MOST_STEPS_BACK) -> int:
        """A bound on the bits of a 32-bit integer, taken as unsigned."""
        if node not in self._largest:
            self._largest[node] = min(self._bound(node, steps - 1), ONES) if steps else ONES
        return self._largest[node]

    def _bound(self, node: Node, steps: int) -> int:
        op, args = node.op, node.args
        if op is ops.CONSTANT:
            return int(node.attrs["value"]) & ONES
        if op is ops.WORKITEM_ID:
            return self.workgroup - 1
        if op in _LARGEST:
            return _LARGEST[op](self.largest(args[0], steps), self.largest(args[1], steps))
        if op is ops.SHIFT_RIGHT and (count := constant_of(args[1])) is not None:
            largest = self.largest(args[0], steps)
            return ONES if largest >> 31 and node.dtype in dtypes.SIGNED else largest >> count
        if op in (ops.CAST, ops.BITCAST) and args[0].dtype in dtypes.INTEGERS:
            if args[0].dtype.itemsize == 4:
                return self.largest(args[0], steps)
            if args[0].dtype in dtypes.UNSIGNED:
                return (1 << 8 * args[0].dtype.itemsize) - 1
        return ONES
