"""Reorders the instructions within each block, as far as the registers allow."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from random import Random

from rocroller.amdgpu.isa.rows import Unit
from rocroller.amdgpu.scheduling.graph import Graph
from rocroller.amdgpu.scheduling.policies import Room, at_random, by_priority, cooperative, round_robin
from rocroller.amdgpu.virtual import Block, Op
from rocroller.ir.config import Config

_POLICIES = {"priority": by_priority, "round_robin": round_robin, "cooperative": cooperative, "random": at_random}


def _free_part(ops: list[Op]) -> int:
    """How many instructions come before those that end the block."""
    count = len(ops)
    if ops and (ops[-1].row.unit is Unit.BRANCH or "end" in ops[-1].row.traits):
        count -= 1
        while ops[count].glued:
            count -= 1
    return count


def schedule(
    blocks: list[Block], pressures: Mapping[str, list[int]], budgets: Mapping[str, int], config: Config
) -> None:
    """`pressures` gives each file's registers in use, at the entry and after each instruction in source order."""
    if config.scheduler == "sequential":
        return
    policy, random = _POLICIES[config.scheduler or "priority"], Random(config.seed)
    end = 0
    for block in blocks:
        ops, start = block.ops, end
        end += len(ops)
        count = _free_part(ops)
        if count < 2:
            continue
        graph = Graph(ops[:count])
        bounds, growths, spares = graph.bounds, [], []
        for file in "sv":
            pressure = pressures[file][start : end + 1]
            growths.append([max(pressure[last] - pressure[first], 0) for first, last in pairwise(bounds)])
            spares.append(budgets[file] - max(pressure))
        order = policy(graph, Room(growths[0], growths[1], *spares), random)
        block.ops = [op for step in order for op in ops[bounds[step] : bounds[step + 1]]] + ops[count:]
