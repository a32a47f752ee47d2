"""How many threads share a kernel's tiles."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from math import prod
from typing import NamedTuple

from rocroller.ir import ops
from rocroller.ir.config import LARGEST_WORKGROUP
from rocroller.ir.dtypes import PACKED_WIDTHS
from rocroller.ir.errors import ResourceError
from rocroller.ir.limits import MOST_ELEMENTS_OF_A_LANE
from rocroller.ir.nodes import Node
from rocroller.ir.target import Target
from rocroller.passes.context import Context
from rocroller.passes.tiling import BRIEF_PER_LANE, LONGEST_RESIDENT_ROW, WAVES, next_power_of_two

_FEWEST_ELEMENTS = 4  # of the largest tile, for each lane: one vector
_MOST_ELEMENTS = 32  # twice as many, if all are bytes
_CLUSTERED_ELEMENTS = 56  # for each lane, so that three workgroups fit; twice as many of 16 bits
_CLUSTERED_THREADS = 256  # few, so that one workgroup loads while another on its unit waits for its cluster
_BRIEF_THREADS = 512  # where a launch lasts as long as one lane's work
_ACCUMULATORS = 64  # for each lane
_PRODUCT_WAVES = 8  # beyond these, each wave is allowed too few registers for its accumulators
_WIDE_FRAGMENT = 192  # bits in each lane


class Team(NamedTuple):
    """The threads that share a kernel's tiles: one workgroup's, or those of a cluster of workgroups."""

    workgroup: int
    cluster: int = 1

    @property
    def threads(self) -> int:
        return self.workgroup * self.cluster


def _has_wide_fragments(tile: Node, target: Target) -> bool:
    """Whether a product's operands take so many registers that more waves would have none left to read ahead."""
    if tile.op is not ops.DOT or tile.args[2].op is ops.CONSTANT:  # vector work follows, which more waves hide
        return False
    types = tile.attrs.get("formats", (tile.args[0].dtype, tile.args[1].dtype))
    bits = max(PACKED_WIDTHS.get(dtype, 8 * dtype.itemsize) for dtype in types)
    return any(
        row.operands == types and row.a.slot_count * bits >= _WIDE_FRAGMENT for row in target.matrix_instructions
    )


def choose_team(tiles: Sequence[Node], grid: Node, context: Context) -> Team:
    target = context.target
    largest = max(tiles, key=lambda tile: prod(tile.sizes), default=None)
    elements = prod(largest.sizes) if largest else 1
    most = target.largest_cluster if "may_cluster" in grid.attrs and not context.config.workgroup else 1
    cluster = min(next_power_of_two(-(-elements // (_CLUSTERED_ELEMENTS * _CLUSTERED_THREADS))), most)
    cluster = cluster if elements > LONGEST_RESIDENT_ROW else 1
    if largest and elements > 2 * target.unit_registers * cluster:
        cause = (
            f"A tile of shape {largest.sizes} is too large for {target.name}, "
            f"whose compute units have {target.unit_registers} registers each."
        )
        line = next((tile.line for tile in tiles if tile.line and tile.sizes == largest.sizes), None)
        raise ResourceError.at(cause, line, "use smaller tiles, or loop over this one with rr.tiles")
    if context.config.workgroup_shape:
        team = Team(prod(context.config.workgroup_shape))
        if largest and elements > MOST_ELEMENTS_OF_A_LANE * team.threads:
            cause = f"A workitem holds at most {MOST_ELEMENTS_OF_A_LANE} elements of a tile, and this has {elements}."
            raise ResourceError.at(cause, largest.line, "use smaller tiles, or a larger workgroup")
        return team
    if cluster > 1:
        first = takewhile(lambda node: not node.regions, grid.regions[0].body)  # before any reduction
        loaded = sum(node.dtype.itemsize for node in first if node.op is ops.LOAD and prod(node.sizes) == elements)
        return Team(_CLUSTERED_THREADS // (2 if loaded <= 2 else 1), cluster)

    def waves_for(count: int, each: int) -> int:
        return next_power_of_two(count // (each * target.wave))

    usual = _BRIEF_THREADS // target.wave if "is_brief" in grid.attrs else WAVES
    waves = min(waves_for(elements, _FEWEST_ELEMENTS), usual)
    if "is_brief" in grid.attrs:
        waves = max(waves, min(waves_for(elements, BRIEF_PER_LANE), WAVES))
    if results := [prod(tile.sizes) for tile in tiles if tile.op is ops.DOT]:
        most = WAVES if any(_has_wide_fragments(tile, target) for tile in tiles) else _PRODUCT_WAVES
        return Team(target.wave * max(waves, min(waves_for(max(results), _ACCUMULATORS), most)))
    each = _MOST_ELEMENTS * (2 if all(tile.dtype.itemsize == 1 for tile in tiles) else 1)
    return Team(min(target.wave * max(waves, waves_for(elements * 4 // 5, each)), LARGEST_WORKGROUP))
