"""Physical registers. All files share one numbering, which extends the hardware's operand codes."""

from __future__ import annotations

from functools import cache

SGPRS, VGPRS, AGPRS = 102, 256, 256  # how many a wave can name
FIRST_VGPR, FIRST_AGPR, END_OF_REGISTERS = 256, 512, 768


class Register:
    """`count` consecutive 32-bit registers. Make them with `sgpr`, `vgpr`, `agpr` or `register`, which intern them.

    `file` is "s", "v" or "a", and `index` counts within it. `first` is the shared number: the scalar operand code
    (VCC is 106, M0 124, EXEC 126, SCC 253), 256 + n for vn, or 512 + n for an. `mask` has those bits set, so sets of
    registers are integers."""

    __slots__ = ("count", "file", "first", "index", "mask")

    def __init__(self, first: int, count: int) -> None:
        self.first = first
        self.count = count
        self.file = "sva"[first >> 8]
        self.index = first & 255
        self.mask = ((1 << count) - 1) << first

    def part(self, offset: int, count: int = 1) -> Register:
        return register(self.first + offset, count)

    def __repr__(self) -> str:
        if self.first in SPECIAL_SOURCES:
            return SPECIAL_SOURCES[self.first]
        if self.first & ~1 in _NAMED_PAIRS:
            return _NAMED_PAIRS[self.first & ~1] + ("" if self.count == 2 else ("_lo", "_hi")[self.first & 1])
        if self.count == 1:
            return f"{self.file}{self.index}"
        return f"{self.file}[{self.index}:{self.index + self.count - 1}]"


@cache
def register(first: int, count: int) -> Register:
    return Register(first, count)


def sgpr(index: int, count: int = 1) -> Register:
    return register(index, count)


def vgpr(index: int, count: int = 1) -> Register:
    return register(FIRST_VGPR + index, count)


def agpr(index: int, count: int = 1) -> Register:
    return register(FIRST_AGPR + index, count)


_NAMED_PAIRS = {102: "flat_scratch", 104: "xnack_mask", 106: "vcc", 126: "exec"}
SPECIAL_SOURCES = {
    124: "m0",
    235: "src_shared_base",
    236: "src_shared_limit",
    237: "src_private_base",
    238: "src_private_limit",
    251: "src_vccz",
    252: "src_execz",
    253: "src_scc",
}

VCC = register(106, 2)
M0 = register(124, 1)
EXEC = register(126, 2)
VCCZ = register(251, 1)
EXECZ = register(252, 1)
SCC = register(253, 1)

SCALAR_MASK = (1 << FIRST_VGPR) - 1
VECTOR_MASK = (1 << END_OF_REGISTERS) - 1 - SCALAR_MASK
