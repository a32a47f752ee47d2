"""The passes, in order: from the traced program to one lane program for each GPU kernel."""

from __future__ import annotations

from collections.abc import Callable

from rocroller.ir.nodes import Program
from rocroller.passes.barriers import place_barriers
from rocroller.passes.context import Context
from rocroller.passes.edges import separate_edges
from rocroller.passes.engine_loads import spare_engine
from rocroller.passes.expansions import expand_elementwise
from rocroller.passes.fusion.fuse import fuse
from rocroller.passes.fusion.reductions import restate_reductions
from rocroller.passes.fusion.reshapes import fold_reshapes
from rocroller.passes.fusion.searches import split_searches
from rocroller.passes.fusion.temporaries import narrow_temporaries
from rocroller.passes.grids import flatten_grids
from rocroller.passes.lanes.kernels import lower_to_lanes
from rocroller.passes.layouts.assign import assign_layouts
from rocroller.passes.layouts.parking import park_rows
from rocroller.passes.loops import drop_ragged_trips, hoist_invariants, merge_loops
from rocroller.passes.narrow.compact import compact_loads
from rocroller.passes.narrow.copies import arrange_operands
from rocroller.passes.narrow.products import factor_products, match_products
from rocroller.passes.operands import align_operands
from rocroller.passes.pipelining import pipeline_loops
from rocroller.passes.products import accumulate_in_products, unbatch_products
from rocroller.passes.shared_memory import allocate_shared
from rocroller.passes.simplify import drop_dead_nodes, simplify
from rocroller.passes.softmax import fold_softmax_factors
from rocroller.passes.specialise import specialise_strides
from rocroller.passes.steady_state import peel_masks
from rocroller.passes.stream_k.streaming import stream_sums
from rocroller.passes.tiling import choose_tiles

PIPELINE: tuple[Callable[[Program, Context], Program], ...] = (
    specialise_strides,
    choose_tiles,
    simplify,
    narrow_temporaries,
    factor_products,
    arrange_operands,
    align_operands,
    spare_engine,
    fold_reshapes,
    restate_reductions,
    fuse,
    split_searches,
    flatten_grids,
    unbatch_products,
    merge_loops,
    drop_ragged_trips,
    simplify,
    accumulate_in_products,
    fold_softmax_factors,
    stream_sums,
    separate_edges,
    compact_loads,  # after the last `simplify`, which would fold its views back into loads
    match_products,
    assign_layouts,
    expand_elementwise,
    drop_dead_nodes,
    park_rows,
    hoist_invariants,
    pipeline_loops,
    peel_masks,
    allocate_shared,
    place_barriers,
    lower_to_lanes,
)


def lower(
    program: Program, context: Context, until: str | None = None, verify: bool = False, first: int = 0
) -> Program:
    """Run the passes from a place on, or stop after the last of a name. `verify` checks the program after each."""
    names = [step.__name__ for step in PIPELINE]
    for step in PIPELINE[first : len(names) - names[::-1].index(until) if until else None]:
        program = step(program, context)
        if verify:
            from rocroller.ir import verify as rules

            rules.verify(program, context.facts.values, step.__name__)
    return program
