"""The 64 bytes that tell the hardware how to start a kernel."""

from __future__ import annotations

from collections.abc import Iterator
from struct import Struct

from rocroller.amdgpu.features import Feature
from rocroller.amdgpu.machine import USER_SGPRS, Kernel
from rocroller.amdgpu.registers import AGPRS, SGPRS, VGPRS
from rocroller.amdgpu.targets import has
from rocroller.ir.errors import CodeObjectError, CompilerBug

_DESCRIPTOR = Struct("<III4xq20xIIIHH4x")
DESCRIPTOR_SIZE = _DESCRIPTOR.size
RESERVED_SGPRS = 6  # VCC, the XNACK mask and flat scratch count against a wave's allocation
_MOST_USER_SGPRS = 16
_MODE_BITS = {"dx10_clamp": 21, "ieee_mode": 23, "fp16_overflow": 26}


def accum_offset(kernel: Kernel) -> int:
    """Where the AGPRs start in the register file that they share with the VGPRs."""
    return max(kernel.vgprs, 1) + 3 & ~3


def vector_registers(kernel: Kernel) -> int:
    return accum_offset(kernel) + kernel.agprs if kernel.agprs else max(kernel.vgprs, 1)


def scalar_registers(kernel: Kernel) -> int:
    """All that count against the allocation, the ones that the hardware fills included."""
    filled = kernel.user_sgpr_count + sum(kernel.workgroup_ids) + kernel.workgroup_info + has_scratch(kernel)
    return max(kernel.sgprs, filled) + RESERVED_SGPRS


def has_scratch(kernel: Kernel) -> bool:
    return kernel.uses_scratch or kernel.scratch_bytes > 0


def pack_descriptor(kernel: Kernel, entry_offset: int) -> bytes:
    """`entry_offset` is the entry's address less the descriptor's."""
    if (
        kernel.vgprs > VGPRS
        or kernel.agprs > AGPRS
        or kernel.sgprs > SGPRS
        or kernel.user_sgpr_count > _MOST_USER_SGPRS
    ):
        raise CompilerBug(f"{kernel.name} declares more registers than a wave can have.")
    rsrc1 = (vector_registers(kernel) - 1) // 8 | (scalar_registers(kernel) - 1) // 8 << 6 | kernel.float_mode << 12
    rsrc1 |= sum(getattr(kernel, name) << bit for name, bit in _MODE_BITS.items())
    rsrc2 = has_scratch(kernel) | kernel.user_sgpr_count << 1 | kernel.lane_id_dimensions - 1 << 11
    rsrc2 |= sum(enabled << bit for bit, enabled in enumerate((*kernel.workgroup_ids, kernel.workgroup_info), 7))
    rsrc3 = accum_offset(kernel) // 4 - 1
    user_sgprs = sum(1 << bit for bit, name in enumerate(USER_SGPRS) if name in kernel.user_sgprs)
    preload = kernel.preloaded | kernel.preload_offset << 7
    sizes = kernel.lds_bytes, kernel.scratch_bytes, kernel.kernarg_size
    return _DESCRIPTOR.pack(*sizes, entry_offset, rsrc3, rsrc1, rsrc2, user_sgprs, preload)


def unpack_descriptor(name: str, data: bytes, fewest_reserved_sgprs: int) -> tuple[Kernel, int]:
    """A kernel without code or arguments, and its entry's address less the descriptor's."""
    if len(data) < DESCRIPTOR_SIZE:
        raise CodeObjectError(f"The descriptor of {name} is cut short.")
    lds, scratch, kernarg, entry_offset, rsrc3, rsrc1, rsrc2, user_sgprs, preload = _DESCRIPTOR.unpack_from(data)
    granted, vgprs = ((rsrc1 & 63) + 1) * 8, ((rsrc3 & 63) + 1) * 4
    kernel = Kernel(
        name,
        [],
        vgprs=vgprs,
        agprs=min(granted - vgprs, AGPRS),
        sgprs=min(((rsrc1 >> 6 & 15) + 1) * 8 - fewest_reserved_sgprs, SGPRS),
        lds_bytes=lds,
        scratch_bytes=scratch,
        workgroup_ids=(bool(rsrc2 & 1 << 7), bool(rsrc2 & 1 << 8), bool(rsrc2 & 1 << 9)),
        lane_id_dimensions=(rsrc2 >> 11 & 3) + 1,
        user_sgprs=tuple(name for bit, name in enumerate(USER_SGPRS) if user_sgprs >> bit & 1),
        preloaded=preload & 127,
        preload_offset=preload >> 7,
        kernarg_bytes=kernarg,
        workgroup_info=bool(rsrc2 & 1 << 10),
        uses_scratch=bool(rsrc2 & 1),
        float_mode=rsrc1 >> 12 & 255,
    )
    for field, bit in _MODE_BITS.items():
        setattr(kernel, field, bool(rsrc1 >> bit & 1))
    problems = {
        "starts its AGPRs beyond its registers": vgprs > granted,
        "asks for lane ids in four dimensions": kernel.lane_id_dimensions > 3,
        "counts other user SGPRs than it enables": rsrc2 >> 1 & 31 != kernel.user_sgpr_count,
        f"asks for more than {_MOST_USER_SGPRS} user SGPRs": kernel.user_sgpr_count > _MOST_USER_SGPRS,
        "asks for waves of 32 lanes": user_sgprs >> 10 & 1,
    }
    for problem, present in problems.items():
        if present:
            raise CodeObjectError(f"The descriptor of {name} {problem}.")
    return kernel, entry_offset


def descriptor_directives(kernel: Kernel, processor: str) -> Iterator[tuple[str, int]]:
    """The `.amdhsa_` settings from which LLVM builds the descriptor that `kernel` was read from, with all six
    reserved SGPRs taken off its count."""
    architected_scratch = has(processor, Feature.ARCHITECTED_SCRATCH)
    yield "group_segment_fixed_size", kernel.lds_bytes
    yield "private_segment_fixed_size", kernel.scratch_bytes
    yield "kernarg_size", kernel.kernarg_bytes
    yield "user_sgpr_count", kernel.user_sgpr_count
    yield from ((f"user_sgpr_{name}", 1) for name in kernel.user_sgprs)
    yield "user_sgpr_kernarg_preload_length", kernel.preloaded
    yield "user_sgpr_kernarg_preload_offset", kernel.preload_offset
    scratch = "enable_private_segment" if architected_scratch else "system_sgpr_private_segment_wavefront_offset"
    yield scratch, kernel.uses_scratch
    yield from ((f"system_sgpr_workgroup_id_{axis}", on) for axis, on in zip("xyz", kernel.workgroup_ids, strict=True))
    yield "system_sgpr_workgroup_info", kernel.workgroup_info
    yield "system_vgpr_workitem_id", kernel.lane_id_dimensions - 1
    yield "next_free_vgpr", kernel.vgprs + kernel.agprs
    yield "accum_offset", kernel.vgprs
    yield "next_free_sgpr", kernel.sgprs
    fields = ("round_mode_32", "round_mode_16_64", "denorm_mode_32", "denorm_mode_16_64")
    yield from ((f"float_{field}", kernel.float_mode >> 2 * n & 3) for n, field in enumerate(fields))
    yield from ((name, getattr(kernel, name)) for name in _MODE_BITS)
