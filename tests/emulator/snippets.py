"""Kernels written in assembly, for LLVM to assemble."""

import numpy as np

from rocroller import emulator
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
.amdhsa_user_sgpr_kernarg_segment_ptr 1
.amdhsa_group_segment_fixed_size 1024
.amdhsa_private_segment_fixed_size 16
.amdhsa_next_free_vgpr 48
.amdhsa_accum_offset 40
.amdhsa_next_free_sgpr 26
.end_amdhsa_kernel
.amdgpu_metadata
amdhsa.version: [1, 2]
amdhsa.kernels:
  - {{.name: k, .symbol: k.kd, .kernarg_segment_size: 16, .kernarg_segment_align: 8, .group_segment_fixed_size: 1024,
     .private_segment_fixed_size: 16, .wavefront_size: 64, .sgpr_count: 32, .vgpr_count: 48,
     .max_flat_workgroup_size: 256,
     .args: [{{.offset: 0, .size: 8, .value_kind: global_buffer, .address_space: global}},
             {{.offset: 8, .size: 8, .value_kind: global_buffer, .address_space: global}}]}}
.end_amdgpu_metadata
"""
STORE = "global_store_dword v1, v2, s[6:7]"  # out[lane] = v2
LOAD = "global_load_dword v2, v1, s[4:5]; s_waitcnt vmcnt(0)"  # v2 = x[lane]


def build(body, target="gfx942"):
    """Semicolons separate the instructions."""
    return link(assemble(_MODULE.format(body=body.replace(";", "\n")), target))


def run(body, x=None, out=None, grid=1, workgroup=64, target="gfx942"):
    x = np.arange(256, dtype=np.int32) if x is None else x
    out = np.zeros(grid * workgroup, np.int32) if out is None else out
    emulator.run(build(body, target), "k", grid, workgroup, [x, out])
    return out
