"""Of two waves that both can issue, a SIMD prefers the older, although the other may have a matrix instruction."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise

from rocroller.amdgpu.isa.rows import Row, Unit
from rocroller.amdgpu.virtual import ESSENTIAL, Op, make_op

_LONG = 24  # vector instructions in a row


def with_priorities(isa: Mapping[str, Row], ops: list[Op]) -> list[Op]:
    """A loop's instructions, with a low priority for each long stretch of vector arithmetic, else a high one."""
    products = [n for n, op in enumerate(ops) if op.row.matrix]
    changes: dict[int, int] = {}
    for before, after in pairwise([-1, *products, len(ops)] if products else ()):
        if sum(op.row.unit is Unit.VALU for op in ops[before + 1 : after]) >= _LONG:
            changes |= {before + 1: 0, after if after < len(ops) else products[0]: 1}
    marked: list[Op] = []
    for n, op in enumerate(ops):
        if n in changes:
            marked.append(make_op(isa["s_setprio"], (changes[n],), line=op.line, accesses=ESSENTIAL))
        marked.append(op)
    return marked
