"""Scratch memory, for spills. It uses SGPRs above those that are allocated, which only costs a spilling kernel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rocroller.amdgpu.isa.rows import Row
from rocroller.amdgpu.machine import USER_SGPRS, Code, Instruction, Kernel
from rocroller.amdgpu.registers import sgpr
from rocroller.amdgpu.targets import WAVE
from rocroller.amdgpu.virtual import Op, make_op

_DESCRIPTOR, _OFFSET = sgpr(96, 4), sgpr(100)
_IMMEDIATES = 1 << 12
_BUFFER = "private_segment_buffer"


def _is_addressed_by_hardware(isa: Mapping[str, Row]) -> bool:
    return "scratch_load_dword" in isa


def scratch_access(isa: Mapping[str, Row], verb: str, word: Any, slot: int) -> list[Op]:
    """Load or store a word in a lane's own slot."""
    near = 4 * slot % _IMMEDIATES
    far = 4 * slot - near
    if _is_addressed_by_hardware(isa):
        data = (word, None) if verb == "load" else (None, word)
        access = make_op(isa[f"scratch_{verb}_dword"], (*data, _OFFSET if far else None), {"offset": near})
    else:
        far *= WAVE  # soffset counts the bytes of all lanes
        access = make_op(
            isa[f"buffer_{verb}_dword"], (word, None, _DESCRIPTOR, _OFFSET if far else 0), {"offset": near}
        )
    return [make_op(isa["s_mov_b32"], (_OFFSET, far)), access] if far else [access]


def provide_scratch(kernel: Kernel, isa: Mapping[str, Row], slots: int) -> None:
    """gfx90a passes a descriptor ahead of all else, so a prologue puts things where the code expects them."""
    kernel.scratch_bytes, kernel.sgprs = 4 * slots, _OFFSET.index + 1
    if _is_addressed_by_hardware(isa):
        return
    pointer = USER_SGPRS[_BUFFER]
    workgroup_id, wave_offset = sgpr(pointer + 2), sgpr(pointer + 3)
    prologue: Code = [
        Instruction(isa["s_add_u32"], (_DESCRIPTOR.part(0), sgpr(0), wave_offset)),
        Instruction(isa["s_addc_u32"], (_DESCRIPTOR.part(1), sgpr(1), 0)),
        Instruction(isa["s_mov_b64"], (_DESCRIPTOR.part(2, 2), sgpr(2, 2))),
        Instruction(isa["s_mov_b64"], (sgpr(0, 2), sgpr(pointer, 2))),
        Instruction(isa["s_mov_b32"], (sgpr(2 + kernel.preloaded), workgroup_id)),
    ]
    for n in range(kernel.preloaded):
        prologue.append(Instruction(isa["s_load_dword"], (sgpr(2 + n), sgpr(0, 2), None), {"offset": 4 * n}))
    kernel.code[:0] = prologue
    kernel.user_sgprs, kernel.preloaded = (_BUFFER, *kernel.user_sgprs), 0
