"""A model of a matrix product's time, by tile. It runs on the host at compile time, and again in a guard."""

from __future__ import annotations

from functools import lru_cache

TILES = (
    (256, 256),
    (256, 224),
    (128, 256),
    (128, 192),
    (128, 128),
    (64, 128),
    (128, 64),
    (64, 64),
    (16, 64),
    (64, 16),
    (16, 16),
)
SHORTEST_PART = 256  # of the summed axis, where workgroups share it

# Costs count the time of one multiply-add on a compute unit's matrix cores.
_PER_LOADED_ELEMENT = 64
_STARTING_DEPTH = 256  # filling the pipeline and storing the result take as long as this much of k
_PER_PARTIAL_RESULT = 12  # spread over the whole chip
_PER_LAUNCH = 15_000_000


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


@lru_cache(maxsize=1024)
def best_product_plan(m: int, n: int, k: int, batches: int, units: int, largest: int, may_split: int) -> int:
    """Twice the best tile's place in TILES, plus one if workgroups should share k. `largest` bounds the tile's area."""
    costs = {}
    for place, (rows, columns) in enumerate(TILES):
        tiles = max(batches * _cdiv(m, rows) * _cdiv(n, columns), 1)
        is_thin = (rows == 16 < m) or (columns == 16 < n)
        if rows * columns <= largest and not is_thin:
            each = rows * columns + _PER_LOADED_ELEMENT * (rows + columns)
            costs[2 * place] = _cdiv(tiles, units) * each * (k + _STARTING_DEPTH)
            if may_split and (parts := min(units // tiles, k // SHORTEST_PART)) > 1:
                combining = _PER_LAUNCH + _PER_PARTIAL_RESULT * parts * batches * m * n
                costs[2 * place + 1] = each * (k // parts + _STARTING_DEPTH) + combining
    return min(costs, key=costs.__getitem__)
