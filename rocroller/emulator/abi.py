"""What a kernel finds when it starts: its arguments, the dispatch packet and its first registers."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rocroller.amdgpu.machine import USER_SGPRS, Argument, Kernel
from rocroller.amdgpu.registers import EXEC, FIRST_VGPR
from rocroller.emulator.findings import LANES, Array
from rocroller.emulator.memory import Blank, Memory
from rocroller.emulator.waves import DX10_CLAMP, FP16_OVERFLOW, IEEE, MODE, Waves, lanes_to_mask, split, uniform
from rocroller.ir.errors import describe

# Flat addresses whose high dword is one of these lie in LDS or scratch.
SHARED_APERTURE, PRIVATE_APERTURE = 0x10000, 0x20000
# gfx90a kernels must add the wave's offset to the scratch base that they are given, which yields this address.
SCRATCH_ADDRESS, _SCRATCH_WAVE_OFFSET = 1 << 40, 1 << 28
SWIZZLE = 1 << 31  # in word 1 of a buffer descriptor
_KERNARG_LINE = 64  # compilers read past the last argument, within its cache line

Dimensions = tuple[int, int, int]


class Dispatch(NamedTuple):
    grid: Dimensions  # in workgroups
    workgroup: Dimensions
    dynamic_lds: int

    @property
    def waves_per_group(self) -> int:
        return -(-math.prod(self.workgroup) // LANES)


def _hidden_values(dispatch: Dispatch) -> dict[str, int]:
    """The hidden arguments that are not zero."""
    grid, workgroup, dynamic_lds = dispatch
    values = {
        "hidden_grid_dims": max([1] + [axis + 1 for axis in range(3) if grid[axis] * workgroup[axis] > 1]),
        "hidden_dynamic_lds_size": dynamic_lds,
        "hidden_shared_base": SHARED_APERTURE,
        "hidden_private_base": PRIVATE_APERTURE,
    }
    for axis, count, size in zip("xyz", grid, workgroup, strict=True):
        values[f"hidden_block_count_{axis}"], values[f"hidden_group_size_{axis}"] = count, size
    return values


def _encode(kernel: Kernel, position: int, slot: Argument, value: Any, pointer: int | None) -> bytes:
    by_pointer = slot.kind == "global_buffer"
    if value is None:
        encoded = bytes(8)
    elif pointer is not None:
        encoded = pointer.to_bytes(8, "little")
    elif isinstance(value, np.generic | bytes):
        encoded = value if isinstance(value, bytes) else value.tobytes()
    else:
        encoded = b""
    if len(encoded) != slot.size or (by_pointer and isinstance(value, np.generic) and value.dtype.kind not in "iu"):
        wanted = "an array or None" if by_pointer else f"a NumPy scalar of {slot.size} bytes"
        given = "an array" if pointer is not None else type(value).__name__
        raise TypeError(describe(f"argument {position} of kernel {kernel.name} must be {wanted}, not {given}"))
    return encoded


def _as_array(kernel: Kernel, position: int, value: Any) -> Array:
    """A NumPy view, so that another library's array is updated in place too."""
    try:
        array: Array = np.asarray(value) if isinstance(value, np.ndarray) else np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        problem = f"cannot be viewed as a NumPy array ({error})"
    else:
        if array.dtype.isnative and not array.dtype.hasobject:
            return array
        problem = "holds Python objects" if array.dtype.hasobject else "is big-endian"
    raise TypeError(describe(f"argument {position} of kernel {kernel.name} {problem}"))


def pack_arguments(kernel: Kernel, dispatch: Dispatch, args: Sequence[Any], memory: Memory) -> bytes:
    """Map the arrays into memory, and give the kernarg segment.

    `local` pointers take no value from the caller; the first is given the dynamic LDS."""
    local = [slot for slot in kernel.arguments if slot.kind == "dynamic_shared_pointer"]
    explicit = [slot for slot in kernel.arguments if not slot.kind.startswith("hidden_") and slot not in local]
    if not isinstance(args, list | tuple):
        raise TypeError(describe(f"kernel {kernel.name} takes a list of arguments, not a {type(args).__name__}"))
    if len(args) != len(explicit):
        raise TypeError(describe(f"kernel {kernel.name} takes {len(explicit)} arguments, and was given {len(args)}"))
    if len(local) > 1:
        raise TypeError(describe(f"kernel {kernel.name} has several `local` pointers, and dynamic_lds sizes only one"))
    arrays = {
        position: value if isinstance(value, Blank) else _as_array(kernel, position, value)
        for position, value in enumerate(args)
        if isinstance(value, Blank) or (hasattr(value, "__dlpack__") and not isinstance(value, np.generic))
    }
    pointers = memory.add_arguments(arrays)
    hidden = _hidden_values(dispatch) | {"dynamic_shared_pointer": kernel.lds_bytes}
    contents = {slot: hidden.get(slot.kind, 0).to_bytes(slot.size, "little") for slot in kernel.arguments}
    for position, (slot, value) in enumerate(zip(explicit, args, strict=True)):
        contents[slot] = _encode(kernel, position, slot, value, pointers.get(position))
    size = max(kernel.kernarg_size, 4 * (kernel.preload_offset + kernel.preloaded))
    segment = bytearray((size // _KERNARG_LINE + 1) * _KERNARG_LINE)
    for slot, content in contents.items():
        segment[slot.offset : slot.offset + slot.size] = content
    return bytes(segment)


def user_sgprs(kernel: Kernel, dispatch: Dispatch, kernarg: bytes, memory: Memory, preload: bool) -> list[int]:
    kernarg_address = memory.add_bytes("the kernarg segment", kernarg)
    scratch = SCRATCH_ADDRESS - _SCRATCH_WAVE_OFFSET
    values = {
        "private_segment_buffer": scratch | SWIZZLE << 32 | 0xFFFFFFFF << 64 | 0x00E04000 << 96,
        "kernarg_segment_ptr": kernarg_address,
        "flat_scratch_init": scratch,
        "private_segment_size": kernel.scratch_bytes,
    }
    if "dispatch_ptr" in kernel.user_sgprs:
        lanes = [count * size & 0xFFFFFFFF for count, size in zip(dispatch.grid, dispatch.workgroup, strict=True)]
        dimensions, lds = _hidden_values(dispatch)["hidden_grid_dims"], kernel.lds_bytes + dispatch.dynamic_lds
        fields = (dimensions, *dispatch.workgroup, *lanes, kernel.scratch_bytes, lds, kernarg_address)
        values["dispatch_ptr"] = memory.add_bytes("the dispatch packet", struct.pack("<2x4H2x5I8xQ16x", *fields))
    words = [values.get(name, 0) >> 32 * i & 0xFFFFFFFF for name in kernel.user_sgprs for i in range(USER_SGPRS[name])]
    if preload:
        words += struct.unpack_from(f"<{kernel.preloaded}I", kernarg, 4 * kernel.preload_offset)
    return words


def first_mode(kernel: Kernel) -> int:
    flags = kernel.dx10_clamp * DX10_CLAMP | kernel.ieee_mode * IEEE | kernel.fp16_overflow * FP16_OVERFLOW
    return kernel.float_mode | flags


def start_waves(waves: Waves, kernel: Kernel, dispatch: Dispatch, user: list[int], group_ids: Array) -> None:
    """Set the registers that hardware sets. All others stay undefined."""
    count = waves.shape[1]
    system = [
        ids.astype(np.uint32).reshape(-1, 1, 1) if ids.any() else uniform(0)
        for ids, enabled in zip(group_ids, kernel.workgroup_ids, strict=True)
        if enabled
    ]
    if kernel.workgroup_info:
        system.append(np.array([1 << 31 | count] + [count] * (count - 1), np.uint32).reshape(1, -1, 1))
    if kernel.uses_scratch or kernel.scratch_bytes:
        system.append(uniform(_SCRATCH_WAVE_OFFSET))
    item = np.arange(count * LANES, dtype=np.uint32).reshape(1, count, LANES)
    width, height, _ = dispatch.workgroup
    ids = [item % width, item // width % height << 10, item // (width * height) << 20]
    live = split(lanes_to_mask(item < math.prod(dispatch.workgroup)))
    for number, bits in [
        *enumerate(map(uniform, user)),
        *enumerate(system, kernel.user_sgpr_count),
        *enumerate(live, EXEC.first),
        (MODE, uniform(first_mode(kernel))),
        (FIRST_VGPR, np.bitwise_or.reduce(ids[: kernel.lane_id_dimensions])),
    ]:
        waves.write(number, bits, None, None)
    waves.refresh_lanes()
