"""The last steps between allocated code and the encoder."""

from __future__ import annotations

from dataclasses import replace

from rocroller.amdgpu.branches import shorten_branches
from rocroller.amdgpu.flow import join_blocks, split_into_blocks
from rocroller.amdgpu.hazards import insert_wait_states
from rocroller.amdgpu.isa import table
from rocroller.amdgpu.machine import PRELOAD_ENTRY, USER_SGPRS, Code, Instruction, Kernel, Label
from rocroller.amdgpu.registers import sgpr
from rocroller.amdgpu.waits import insert_waits


def finish(kernel: Kernel, processor: str) -> Kernel:
    """Add the waits, the wait states, the hops of long branches, and the entry for firmware that cannot preload."""
    blocks = split_into_blocks(kernel.code)
    insert_waits(blocks, processor)
    insert_wait_states(blocks, processor)  # after the waits, each of which is a wait state
    code = shorten_branches(join_blocks(blocks), table(processor)["s_branch"])  # last, since it measures the code
    prologue = _preload_prologue(kernel, processor) if kernel.preloaded else []
    return replace(kernel, code=prologue + code)


def _preload_prologue(kernel: Kernel, processor: str) -> Code:
    """Old firmware starts here, so this loads what new firmware would have, and branches to where that one starts."""
    isa, names = table(processor), kernel.user_sgprs
    pointer = sgpr(sum(USER_SGPRS[name] for name in names[: names.index("kernarg_segment_ptr")]), 2)
    end = kernel.user_sgpr_count
    at = first = end - kernel.preloaded
    loads: Code = []
    while at < end:
        count = next(n for n in (8, 4, 2, 1) if at + n <= end and at % min(n, 4) == 0)
        row = isa["s_load_dword" + f"x{count}" * (count > 1)]
        offset = 4 * (kernel.preload_offset + at - first)
        loads.append(Instruction(row, (sgpr(at, count), pointer, None), {"offset": offset}))
        at += count
    body = Label("body")
    leave = [Instruction(isa["s_waitcnt"], (), {"lgkmcnt": 0}), Instruction(isa["s_branch"], (body,))]
    padding = [Instruction(isa["s_nop"], (0,))] * (PRELOAD_ENTRY // 4 - 2 * len(loads) - len(leave))
    return [*loads, *leave, *padding, body]
