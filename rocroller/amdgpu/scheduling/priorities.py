"""Of two waves that both can issue, a SIMD prefers the older. In a loop of products, s_setprio makes better choices."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise

from rocroller.amdgpu.isa.rows import Row, Unit
from rocroller.amdgpu.virtual import ESSENTIAL, Op, make_op

_LONG = 24  # vector instructions in a row
_DESCENT = {3: 0.0, 2: 0.4, 1: 0.65, 0: 0.85}  # each priority, and the share of the products after which it starts


def _products_first(ops: list[Op], products: list[int]) -> dict[int, int]:
    """A wave with a long stretch of vector arithmetic before it gives way to one that has products."""
    changes: dict[int, int] = {}
    for before, after in pairwise([-1, *products, len(ops)]):
        if sum(op.row.unit is Unit.VALU for op in ops[before + 1 : after]) >= _LONG:
            changes |= {before + 1: 0, after if after < len(ops) else products[0]: 1}
    return changes


def _laggard_first(ops: list[Op], products: list[int]) -> dict[int, int]:
    """Waves that meet at barriers stay abreast, so that neither ends alone, with nobody to fill its gaps."""
    changes: dict[int, int] = {}
    for start, end in pairwise([-1, *(n for n, op in enumerate(ops) if op.row.name == "s_barrier")]):
        between = [n for n in products if start < n < end]
        for priority, share in _DESCENT.items() if len(between) >= 2 * len(_DESCENT) else ():
            later = between[int(share * len(between)) :]
            changes[1 + next((n for n in later[:4] if ops[n + 1].row.matrix), later[0])] = priority  # in an empty gap
    return changes


def with_priorities(isa: Mapping[str, Row], ops: list[Op], in_step: bool) -> list[Op]:
    """`in_step` says that the waves on a SIMD belong to one workgroup."""
    products = [n for n, op in enumerate(ops) if op.row.matrix]
    if not products:
        return ops
    changes = _products_first(ops, products) or (_laggard_first(ops, products) if in_step else {})
    marked: list[Op] = []
    for n, op in enumerate(ops):
        if n in changes:
            marked.append(make_op(isa["s_setprio"], (changes[n],), line=op.line, accesses=ESSENTIAL))
        marked.append(op)
    return marked
