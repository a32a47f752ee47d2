"""Tiles that two neighbouring workgroups both need, which the copy engine can bring to both at once."""

from __future__ import annotations

from collections.abc import Mapping

from rocroller.ir import expr, ops
from rocroller.ir.expr import Index
from rocroller.ir.nodes import Node
from rocroller.ir.plan import TensorMap
from rocroller.passes.grids import alike_in_pairs, tile_counts
from rocroller.passes.loops import trip_of
from rocroller.passes.pipelining.base import Pipeline

_SECTOR_BYTES = 32  # the engine fetches rows that start within a sector at about half its rate
_LEAST_TRIPS = 8
_LONG_LAUNCH = 300_000  # cycles, after which the chip's power sets its speed


def common_to_pairs(job: Pipeline, boxes: Mapping[Node, tuple[TensorMap, tuple[Index, ...]]]) -> list[Node]:
    """Those of a kernel's only loop's copies that are the same box in workgroups 2n and 2n + 1, if sharing pays."""
    body, facts = job.grid.regions[0], job.context.facts
    loops = [node for node in body.walk() if node.op is ops.LOOP or node.op is ops.WHILE]
    if job.resident != 1 or job.context.target.compute_units % 2 or len(loops) > 1 or loops[0] not in body.body:
        return []
    condition, alike = alike_in_pairs(job.grid)

    def is_alike(*indices: Index) -> bool:
        return all(map(facts.is_host, expr.free_variables(indices) - {job.variable, *alike}))

    common = [copy for copy, (_, index) in boxes.items() if is_alike(*index)]
    if not (common and facts.is_host(job.stop) and isinstance(job.step, int)):
        return []
    pays = facts.prefers(_pays(job, [boxes[copy][0] for copy in common]), "neighbours gain by sharing their loads")
    return common if pays and facts.holds(condition, "rows of tiles come in pairs") else []


def _pays(job: Pipeline, arrays: list[TensorMap]) -> Index:
    """A pair loses about a microsecond to its meetings, and gains only where loads hold it back, or their power."""
    target, trips = job.context.target, expr.cdiv(job.stop, job.step)
    trip = trip_of(job.loop, target)
    cycles = expr.product(tile_counts(job.grid)) * trips * trip.multiplying // target.compute_units
    is_long = expr.at_most(_LONG_LAUNCH, cycles)
    if trip.loaded <= trip.multiplying * target.rates.load_bytes:
        return is_long
    is_skewed = expr.any_of(expr.less(0, array.strides[0] % _SECTOR_BYTES) for array in arrays)
    return expr.any_of([is_long, expr.all_of([is_skewed, expr.at_most(_LEAST_TRIPS, trips)])])
