"""The registers of a batch of waves.

A register is an array over (workgroup, wave, lane) that is never changed in place, with length 1 along any axis on
which it is known not to vary. SGPRs have one lane. So a move is free, and what all workgroups compute alike (LDS
addresses, loop counters) is computed once.

Beside each register is the mask of its undefined bits. An instruction that reads some is evaluated with three
different fillings of them, and a bit of its result is undefined where the three disagree. That needs no rule for each
instruction, and lets `garbage & 0`, an unused half and a lane that is selected away all come out defined."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from rocroller.amdgpu.registers import END_OF_REGISTERS, EXEC, FIRST_VGPR, register
from rocroller.emulator.findings import LANES, Array, refuse, some

Registers = list[Array]
Compute = Callable[[Registers], Sequence[Array]]
Doubt = Array | None  # the undefined bits of a value, or None if it has none
Word = tuple[Array, Doubt]

MODE = 254  # an operand code that these processors leave free holds the MODE register
DX10_CLAMP, IEEE = 1 << 8, 1 << 9  # in MODE: clamping takes NaN to zero; signalling NaNs signal, and omod is ignored
FP16_OVERFLOW = 1 << 23  # in MODE: finite results saturate
USUAL_MODE = IEEE | 0xF0  # which also rounds to nearest even and keeps denormals
LANE = np.arange(LANES, dtype=np.uint32).reshape(1, 1, LANES)


def uniform(value: int, dtype: type = np.uint32) -> Array:
    return np.array(value, dtype, ndmin=3)


ZERO, ONES = uniform(0), uniform(0xFFFFFFFF)
_HALF = np.array(32, np.uint64)  # NumPy converts a Python int at every use


def narrowed(values: Array) -> Array:
    """The same values, with one workgroup standing for all if they are alike."""
    return values[:1] if len(values) > 1 and not some(values != values[:1]) else values


def all_lanes(values: Array) -> Array:
    return values if values.shape[2] == LANES else np.repeat(values, LANES, axis=2)


def join(low: Array, high: Array) -> Array:
    joined: Array = high.astype(np.uint64) << _HALF | low
    return joined


def split(wide: Array) -> list[Array]:
    return [wide.astype(np.uint32), (wide >> _HALF).astype(np.uint32)]


def mask_to_lanes(mask: Array) -> Array:
    """A 64-bit lane mask as a boolean for each lane."""
    return np.unpackbits(np.ascontiguousarray(mask).view(np.uint8), axis=2, bitorder="little").view(np.bool_)


def lanes_to_mask(lanes: Array) -> Array:
    return np.ascontiguousarray(np.packbits(all_lanes(lanes), axis=2, bitorder="little")).view(np.uint64)


def _enabled_lanes(low: Array, high: Array) -> Array | None:
    return mask_to_lanes(narrowed(join(low, high))) if some(~(low & high)) else None


@lru_cache(maxsize=256)
def _enabled_in_every_wave(low: int, high: int) -> Array | None:
    return _enabled_lanes(uniform(low), uniform(high))


def both(first: Array | None, second: Array | None) -> Array | None:
    """The intersection of two masks, where None is everything."""
    return second if first is None else first if second is None else first & second


def any_within(values: Array, mask: Array | None) -> bool:
    return some(values if mask is None else np.logical_and(values, mask))


def fillings(bits: Array, doubt: Array, salt: int) -> tuple[Array, Array]:
    """Two more readings of a value whose undefined bits are held as zeros, or as whatever zeros led to.

    All ones is NaN in every float type; the other is large and positive, and differs between registers."""
    large = 0x79007900 | (salt * 0x9E3779B1 >> 7) & 0x02FF02FF
    return bits | doubt, bits & ~doubt | doubt & large


def disagreement(first: Array, second: Array, third: Array) -> Array:
    differing: Array = first ^ second | first ^ third
    return differing


class Waves:
    """`running` marks the waves that take the current instruction, and `lanes` those of their lanes that EXEC enables.

    Either is None where it would be true throughout."""

    def __init__(self, groups: int, waves_per_group: int) -> None:
        self.shape = (groups, waves_per_group, LANES)
        self.bits: Registers = [ZERO] * END_OF_REGISTERS
        self.doubts: list[Doubt] = [ONES] * END_OF_REGISTERS
        self.running: Array | None = None
        self.lanes: Array | None = None
        self._defined_under: list[Array | None] = [None] * END_OF_REGISTERS  # a mask known to hold no undefined bits

    def select(self, running: Array | None) -> None:
        self.running = running
        self.refresh_lanes()

    def refresh_lanes(self) -> None:
        """Follow a write to EXEC."""
        low, high = self.defined(EXEC.first, "EXEC", self.running), self.defined(EXEC.first + 1, "EXEC", self.running)
        alike = low.size == high.size == 1
        enabled = _enabled_in_every_wave(low.item(), high.item()) if alike else _enabled_lanes(low, high)
        self.lanes = both(self.running, enabled)

    def is_doubtful(self, number: int, mask: Array | None) -> bool:
        doubt = self.doubts[number]
        if doubt is None or mask is None:
            return doubt is not None
        if self._defined_under[number] is mask:
            return False
        if any_within(doubt, mask):
            return True
        self._defined_under[number] = mask
        return False

    def read(self, number: int, mask: Array | None) -> Word:
        return self.bits[number], self.doubts[number] if self.is_doubtful(number, mask) else None

    def defined(self, number: int, purpose: str, mask: Array | None, field: int = 0xFFFFFFFF) -> Array:
        """A register on which more than a value depends, so that the bits in `field` must be defined."""
        if (doubt := self.doubts[number]) is not None and self.is_doubtful(number, mask):
            refuse(doubt & field, mask, f"{purpose} depends on an undefined value, in {register(number, 1)}")
        return self.bits[number]

    def write(self, number: int, bits: Array, doubt: Doubt, mask: Array | None) -> None:
        if mask is None:
            self.bits[number] = bits
            self.doubts[number] = doubt if doubt is not None and some(doubt) else None
            self._defined_under[number] = None
            return
        self.bits[number] = np.where(mask, bits, self.bits[number])
        before = self.doubts[number]
        if doubt is None and (before is None or self._defined_under[number] is mask):
            return
        after = np.where(mask, ZERO if doubt is None else doubt, ZERO if before is None else before)
        self.doubts[number] = after if some(after) else None
        self._defined_under[number] = mask if doubt is None else None

    def evaluate(self, compute: Compute, reads: Sequence[int], writes: Sequence[int], across_lanes: bool) -> None:
        """Run a function of the registers `reads` that gives the registers `writes`.

        With `across_lanes`, it may read and write lanes that EXEC disables."""
        doubts, running = self.doubts, self.running
        lanes = running if across_lanes else self.lanes
        results = compute(self.bits)
        doubtful = [number for number in reads if doubts[number] is not None and self.is_doubtful(number, lanes)]
        unsure: Sequence[Doubt] = (None,) * len(writes)
        if doubtful:
            second, third = self.bits.copy(), self.bits.copy()
            for number in doubtful:
                second[number], third[number] = fillings(self.bits[number], doubts[number], number)  # type: ignore[arg-type]
            unsure = list(map(disagreement, results, compute(second), compute(third)))
        for number, bits, doubt in zip(writes, results, unsure, strict=True):
            self.write(number, bits, doubt, lanes if number >= FIRST_VGPR else running)
