"""Tiles that two neighbouring workgroups both need, which the copy engine can bring to both at once."""

from __future__ import annotations

from collections.abc import Mapping

from rocroller.ir import expr
from rocroller.ir.expr import Index
from rocroller.ir.nodes import Node
from rocroller.passes.engine_loads import fetched_bytes, is_common_to_pairs
from rocroller.passes.grids import alike_in_pairs, tile_counts
from rocroller.passes.loops import trip_of
from rocroller.passes.pipelining.base import Pipeline


def common_to_pairs(job: Pipeline, boxes: Mapping[Node, tuple[Index, ...]]) -> list[Node]:
    """Those of a kernel's only loop's copies that are the same box in workgroups 2n and 2n + 1, if sharing pays."""
    facts = job.context.facts
    if job.resident != 1 or job.context.target.compute_units % 2 or not job.is_only_loop():
        return []
    condition = alike_in_pairs(job.grid)[0]
    common = [copy for copy, index in boxes.items() if is_common_to_pairs(index, job.loop, job.grid, facts)]
    if not (common and facts.is_host(job.stop) and isinstance(job.step, int)):
        return []
    target, trips = job.context.target, expr.cdiv(job.stop, job.step)
    trip, (fetched, spared) = trip_of(job.loop, target), fetched_bytes(job.loop, job.grid, facts)
    numbers = trips, trip.multiplying, fetched, trip.summed, spared, *target.chip(uses_engine=True)
    pays = expr.call("pairing_pays", expr.product(tile_counts(job.grid)), *numbers, lo=0, hi=1)
    is_wanted = facts.prefers(pays, "neighbours gain by sharing their loads")
    return common if is_wanted and facts.holds(condition, "rows of tiles come in pairs") else []
