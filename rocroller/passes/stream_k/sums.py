"""Finding the loop of a grid that only adds up, so that its trips can be made in any grouping."""

from __future__ import annotations

from typing import NamedTuple

from rocroller.ir import expr, ops
from rocroller.ir.builder import writes
from rocroller.ir.facts import Facts
from rocroller.ir.nodes import Node, Region
from rocroller.passes.simplify import count_uses, live_part


class SumLoop(NamedTuple):
    """A grid's body, in three parts. Only the last writes memory."""

    before: list[Node]
    loop: Node
    after: list[Node]

    @property
    def multiplies(self) -> bool:
        return any(node.op is ops.DOT for node in self.loop.regions[0].walk())

    def epilogue(self) -> list[Node]:
        """What follows the loop, and what that needs from before it."""
        return live_part(Region(body=self.before + self.after)).body


def find_sum_loop(grid: Node, facts: Facts) -> SumLoop | None:
    """The first with a product, or else the first."""
    body, found = grid.regions[0].body, []
    for place, node in enumerate(body):
        if writes(node):
            break
        if node.op is ops.LOOP and node.results and facts.is_host(node.attrs["stop"]) and _only_adds(node):
            found.append(SumLoop(body[:place], node, body[place + 1 :]))
    return max(found, key=lambda each: each.multiplies, default=None)


def _only_adds(loop: Node) -> bool:
    region = loop.regions[0]
    uses = count_uses(region)
    if not isinstance(loop.attrs["step"], int):
        return False
    sums = {param: param for param in region.params}  # each value that is a carried one plus something, and which
    for node in region.body:
        addends = node.args if node.op is ops.ADD else node.args[2:3] if node.op is ops.DOT else ()
        if len(running := [x for x in addends if x in sums]) == 1:
            sums[node] = sums[running[0]]
    return (
        tuple(map(sums.get, region.yields)) == region.params
        and all(uses[value] == 1 for value in sums)
        and all(x.dtype.itemsize >= 4 and max(map(expr.highest, x.shape), default=0) < 2**31 for x in region.params)
    )
