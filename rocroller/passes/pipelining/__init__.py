"""Software pipelining: a loop's tiles are fetched during earlier trips, so that no trip waits for memory."""

from __future__ import annotations

from collections.abc import Sequence

from rocroller.ir import ops
from rocroller.ir.builder import Rewriter
from rocroller.ir.nodes import Node, Program
from rocroller.ir.target import GroupScheme
from rocroller.passes.accesses import Indices
from rocroller.passes.context import Context
from rocroller.passes.grids import map_kernels
from rocroller.passes.loops import has_loop_through_shared
from rocroller.passes.pipelining.base import Pipeline
from rocroller.passes.pipelining.direct import directly
from rocroller.passes.pipelining.engine import by_engine
from rocroller.passes.pipelining.fragments import with_fragments_ahead
from rocroller.passes.pipelining.puts import put_results
from rocroller.passes.pipelining.registers import through_registers
from rocroller.passes.simplify import drop_dead_nodes
from rocroller.passes.tiling import at_most


def _as_it_is(job: Pipeline) -> bool:
    """A single trip has nothing to overlap."""
    is_single = (
        job.context.config.stages is None and isinstance(job.step, int) and at_most(job.stop, job.step, job.context)
    )
    if is_single:
        job.b.add(job.loop)
    return is_single


_WAYS = (by_engine, _as_it_is, directly, through_registers)  # each says whether it could


def pipeline_loops(program: Program, context: Context) -> Program:
    """Fill rings in shared memory ahead of their use, in the best way that the target and the operands allow."""
    if context.config.stages == 1 or not (context.config.operands or has_loop_through_shared(program)):
        return program
    if context.config.stages is None and not context.may_spend():
        return program

    def pipeline(grid: Node, indices: Indices) -> Node:
        jobs: list[Pipeline] = []
        if any(isinstance(node.attrs.get("scheme"), GroupScheme) for node in grid.regions[0].walk()):
            grid = put_results(grid, indices, context)

        class Pipeliner(Rewriter):
            def rule(self, node: Node) -> Node | Sequence[Node]:
                if node.op is not ops.LOOP:
                    return self.keep(node)
                loop = node.copy(regions=(self.rewrite_region(node.regions[0]),))
                if context.config.operands:
                    loop = with_fragments_ahead(Pipeline(self, loop, grid, indices, context))
                jobs.append(job := Pipeline(self, loop, grid, indices, context))
                if not (job.cones and any(way(job) for way in _WAYS)):
                    self.add(loop)
                return loop.results[: len(node.results)]

        pipelined = Pipeliner().keep(grid)
        if resident := min((job.resident for job in jobs if job.resident), default=None):
            pipelined = pipelined.with_attrs(resident=resident)
        return next((job.rounds.wrap(pipelined) for job in jobs if job.rounds), pipelined)

    return drop_dead_nodes(map_kernels(program, context, pipeline), context)
