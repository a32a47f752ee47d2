"""Kernels written in assembly, for LLVM to assemble."""

import numpy as np

from rocroller import emulator
from rocroller.amdgpu.code_object import read_code_object, write_code_object
from rocroller.amdgpu.machine import Instruction
from rocroller.ir.errors import Line
from tests.judges.llvm import assemble, link

# The body finds x in s[4:5], out in s[6:7], the workgroup in s2, the lane in v0 and four times that in v1.
_MODULE = """
.text
.globl k
.p2align 8
.type k,@function
k:
s_load_dwordx4 s[4:7], s[0:1], 0
v_lshlrev_b32 v1, 2, v0
s_waitcnt lgkmcnt(0)
{body}
s_endpgm
.rodata
.p2align 6
.amdhsa_kernel k
{directives}
.end_amdhsa_kernel
.amdgpu_metadata
amdhsa.version: [1, 2]
amdhsa.kernels:
  - {{.name: k, .symbol: k.kd, .kernarg_segment_size: 16, .kernarg_segment_align: 8, .group_segment_fixed_size: 1024,
     .private_segment_fixed_size: 16, .wavefront_size: 64, .sgpr_count: 32, .vgpr_count: 48,
     .max_flat_workgroup_size: 1024,
     .args: [{{.offset: 0, .size: 8, .value_kind: global_buffer, .address_space: global}},
             {{.offset: 8, .size: 8, .value_kind: global_buffer, .address_space: global}}]}}
.end_amdgpu_metadata
"""
_SETTINGS = {
    "user_sgpr_kernarg_segment_ptr": 1,
    "group_segment_fixed_size": 1024,
    "private_segment_fixed_size": 16,
    "next_free_vgpr": 48,
    "accum_offset": 40,
    "next_free_sgpr": 26,
    "float_denorm_mode_32": 3,
}
STORE = "global_store_dword v1, v2, s[6:7]"  # out[lane] = v2
BUFFER = "s_mov_b64 s[8:9], s[4:5]; s_mov_b32 s11, 0x27000; s_movk_i32 s10, 256"  # s[8:11] describes x[:64]
LOAD = "global_load_dword v2, v1, s[4:5]; s_waitcnt vmcnt(0)"  # v2 = x[lane]


def build(body, target="gfx942", **settings):
    """Semicolons separate the instructions. `settings` replace `.amdhsa_` directives, or add to them."""
    directives = "\n".join(f".amdhsa_{name} {value}" for name, value in (_SETTINGS | settings).items())
    return link(assemble(_MODULE.format(body=body.replace(";", "\n"), directives=directives), target))


def as_ours(code_object):
    """The same kernel with a line table, as our compiler writes it: each instruction has a line of kernel.py."""
    read = read_code_object(code_object)
    for number, item in enumerate(read.kernel("k").code, 1):
        if isinstance(item, Instruction):
            item.line = Line("kernel.py", number)
    return write_code_object([read.kernel("k")], read.processor)


def run(body, x=None, out=None, grid=1, workgroup=64, target="gfx942", dynamic_lds=0, ours=False, **settings):
    x = np.arange(256, dtype=np.int32) if x is None else x
    out = np.zeros(grid * workgroup, np.int32) if out is None else out
    code_object = build(body, target, **settings)
    emulator.run(as_ours(code_object) if ours else code_object, "k", grid, workgroup, [x, out], dynamic_lds)
    return out
