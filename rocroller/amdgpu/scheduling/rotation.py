"""Hands a loop's last products over to its next trip, which has none of its own until operands arrive from LDS.

On the first trip they multiply zeros, and a copy after the loop makes up for the last."""

from __future__ import annotations

from rocroller.amdgpu import costs
from rocroller.amdgpu.isa.rows import Unit
from rocroller.amdgpu.virtual import Block, Op, Routine, Word, make_op, words_in

_COVERED = 96  # cycles: the first reads of LDS, while other waves are at theirs
_LARGEST_SHARE = 4  # of a trip's products, at most one in this many


def _factors(product: Op) -> list[Word]:
    """With their scales."""
    return [word for x in (*product.operands[1:3], *product.operands[4:]) for word in words_in(x)]


def _last_products(block: Block, spare: int) -> list[Op]:
    """Those that add in place, whose factors are new on each trip, and whose registers the trip then leaves alone.
    The factors keep their registers throughout the loop, and may take `spare` of them."""
    products = [op for op in block.ops if op.row.unit is Unit.MATRIX]
    if not products or not any(op.row.unit is Unit.LDS for op in block.ops[: block.ops.index(products[0])]):
        return []
    wanted = min(_COVERED // costs.pipe_cycles(products[-1]), len(products) // _LARGEST_SHARE)
    fresh = {word for op in block.ops for word in op.writes}.difference(block.passes_on)
    read: set[Word] = set()
    written: set[Word] = set()
    factors: set[Word] = set()
    chosen: list[Op] = []
    for op in reversed(block.ops):
        if len(chosen) == wanted:
            break
        if op.row.unit is Unit.MATRIX:
            d, c = op.operands[0], op.operands[3]
            is_free = written.isdisjoint(op.reads) and read.isdisjoint(d)
            own = _factors(op)
            factors.update(*[word.group or (word,) for word in own])
            if not (is_free and d == c and fresh.isdisjoint(d) and fresh.issuperset(own) and len(factors) <= spare):
                break
            chosen.append(op)
        else:
            read.update(op.reads)
            written.update(op.writes)
    return chosen[::-1]


def rotate_loops(routine: Routine, spare: int) -> bool:
    """Whether any loop changed."""
    blocks, changed = routine.blocks, False
    for before, block, after in zip(blocks, blocks[1:], blocks[2:], strict=False):
        if block.target is not block or not (products := _last_products(block, spare)):
            continue
        factors = dict.fromkeys(word for op in products for word in _factors(op))
        at = before.free_part()
        before.ops[at:at] = [make_op(routine.isa["v_mov_b32"], (word, 0), line=products[0].line) for word in factors]
        block.ops = products + [op for op in block.ops if op not in products]
        after.ops[:0] = [make_op(op.row, op.operands, op.modifiers, op.line) for op in products]
        changed = True
    return changed
