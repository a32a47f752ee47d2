"""Reorders the instructions within each block, as far as the registers allow."""

from __future__ import annotations

from dataclasses import replace
from random import Random

from rocroller.amdgpu.allocation import Budget
from rocroller.amdgpu.allocation.intervals import Intervals
from rocroller.amdgpu.scheduling.graph import Graph
from rocroller.amdgpu.scheduling.policies import at_random, by_priority, cooperative, round_robin
from rocroller.amdgpu.scheduling.priorities import with_priorities
from rocroller.amdgpu.scheduling.room import Room, spare_registers
from rocroller.amdgpu.virtual import Block, Op, Routine, refilled
from rocroller.ir.config import Config

_POLICIES = {"priority": by_priority, "round_robin": round_robin, "cooperative": cooperative, "random": at_random}


def schedule(routine: Routine, intervals: Intervals, budget: Budget, config: Config) -> Routine:
    """The routine with each block's instructions in a new order, within the wanted registers if the source order is."""
    if config.scheduler == "sequential":
        return routine
    policy, random = _POLICIES[config.scheduler or "priority"], Random(config.seed)
    spare = spare_registers(intervals, budget.sgprs, budget.wanted)

    def reordered(block: Block) -> list[Op]:
        ops = block.ops[: block.free_part()]
        if len(ops) < 2:
            return block.ops
        graph = Graph(ops, block.target is block, budget.waves)
        bounds = graph.bounds
        order = policy(graph, Room(ops, bounds, intervals, spare, intervals.firsts[block]), random)
        ops = [op for step in order for op in ops[bounds[step] : bounds[step + 1]]] + block.ops[len(ops) :]
        is_shared = policy is by_priority and block.loops and budget.waves > 1
        return with_priorities(routine.isa, ops, budget.in_step) if is_shared else ops

    return replace(routine, blocks=refilled(routine.blocks, list(map(reordered, routine.blocks))))
