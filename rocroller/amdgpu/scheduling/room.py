"""Keeps a schedule within a register budget.

Whatever has been scheduled, the rest can follow in source order. `Room` knows how many registers that would leave spare
after each instruction, and lets a step go ahead only if none of those numbers would become negative. So a scheduler
never reaches a dead end. The numbers are fields of one integer, which makes a change to a whole range one addition."""

from __future__ import annotations

from collections.abc import Sequence

from rocroller.amdgpu.allocation.intervals import Intervals
from rocroller.amdgpu.virtual import Op, Word

_FIELD_BYTES = 4  # for each instruction: spare vector registers in the low half, and scalar ones in the high half
_FIELD = 8 * _FIELD_BYTES
_UNITS = {"v": 1, "s": 1 << _FIELD // 2}
_VECTORS = _UNITS["s"] - 1
_SIGNS = sum(_UNITS.values()) << _FIELD // 2 - 1  # set in a field while its numbers are not negative


def spare_registers(intervals: Intervals, scalars: int, vectors: int) -> bytes:
    """The fields for a whole routine in source order."""
    pairs = zip(intervals.pressure("s", whole=True), intervals.pressure("v", whole=True), strict=True)
    unit = _UNITS["s"]
    fields = [_SIGNS + (s < scalars and (scalars - s) * unit) + (v < vectors and vectors - v) for s, v in pairs]
    return b"".join([field.to_bytes(_FIELD_BYTES, "little") for field in fields])


class _Tenant:
    """A group that takes or frees its registers within the block. `start` and `end` count its instructions."""

    __slots__ = ("end", "size", "start", "users")

    def __init__(self, size: int, start: int, end: int) -> None:
        self.size, self.start, self.end = size, start, end
        self.users: list[int] = []  # the steps not yet taken


class Room:
    """`first` is the earliest step not taken, which is always allowed."""

    __slots__ = ("_bounds", "_count", "_ones", "_spare", "_tenants", "done", "first")

    def __init__(self, ops: Sequence[Op], bounds: list[int], intervals: Intervals, spare: bytes, at: int) -> None:
        """`at` is the place of the first instruction among the intervals."""
        count = self._count = len(ops)
        self._bounds, self.first, self.done = bounds, 0, [False] * len(bounds)
        self._ones = int.from_bytes((1).to_bytes(_FIELD_BYTES, "little") * count, "little")
        self._spare = int.from_bytes(spare[_FIELD_BYTES * at : _FIELD_BYTES * (at + count)], "little")
        self._tenants: list[list[_Tenant]] = []
        known: dict[Word, _Tenant | None] = {}
        for op in ops:
            if not op.glued:
                self._tenants.append(tenants := [])
            for operand in op.operands:
                word = operand[0] if type(operand) is tuple else operand
                if type(word) is not Word:
                    continue
                group = word.group or (word,)
                if (word := group[0]) not in known:
                    start, end = intervals.starts[word] - at, intervals.end(group) - at
                    is_tenant = start >= 0 or (end < count and start > -at)
                    known[word] = _Tenant(len(group) * _UNITS[word.file], start, end) if is_tenant else None
                if (tenant := known[word]) and tenant not in tenants:
                    tenant.users.append(len(self._tenants) - 1)
                    tenants.append(tenant)

    def _after(self, step: int) -> int:
        """The fields, from the first step's on, once this step is taken."""
        spare, first, count, ones = self._spare, self._bounds[self.first], self._count, self._ones
        for tenant in self._tenants[step]:
            if tenant.start > first:
                spare -= tenant.size * (ones >> _FIELD * (count - tenant.start + first))
            if len(tenant.users) == 1 and first < tenant.end < count:
                spare += tenant.size * (ones >> _FIELD * (count - tenant.end + first))
        return spare

    def allows(self, step: int, reserve: int = 0) -> bool:
        """If it takes any vector registers, it must leave `reserve` of them."""
        if step == self.first:
            return True
        after = self._after(step)
        if after & _VECTORS >= self._spare & _VECTORS:
            reserve = 0
        ones = self._ones >> _FIELD * (self._count - self._bounds[step] + self._bounds[self.first])
        signs = ones * _SIGNS
        return after - reserve * ones & signs == signs

    def frees(self, step: int) -> bool:
        """Whether the step would give back more vector registers than it takes."""
        gain = 0
        for tenant in self._tenants[step]:
            gain += (tenant.size & _VECTORS) * (
                (len(tenant.users) == 1 and tenant.end < self._count) - (tenant.start > 0)
            )
        return gain > 0

    def take(self, step: int) -> list[int]:
        """Gives the steps that have become the last to use some registers."""
        done, bounds, last_users = self.done, self._bounds, []
        done[step] = True
        self._spare = self._after(step)
        for tenant in self._tenants[step]:
            tenant.start = 0
            tenant.users.remove(step)
            if len(tenant.users) == 1:
                last_users += tenant.users
        if step == self.first:
            while done[self.first]:
                self.first += 1
            self._spare >>= _FIELD * (bounds[self.first] - bounds[step])
        return last_users
