"""The options that `rr.tune` tries, in rounds. Each round varies the best that the earlier ones found."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from rocroller.compiler import targets
from rocroller.compiler.lowering import Request
from rocroller.ir import expr, ops
from rocroller.ir.expr import cdiv, evaluate
from rocroller.ir.nodes import Node

type Options = dict[str, Any]
type Round = Callable[[Options], list[Options]]

_SIDES = (16, 32, 64, 128, 256)
_MOST_ACCUMULATOR_WORDS = 256 * 128
_TILES_TRIED = 6
_DEPTH_BYTES, _OTHER_DEPTH_BYTES = 128, (64, 256)
_LOADS_PER_PRODUCT = 48  # what fetching one row of an operand costs, in elements of the result
_STREAMING_TILES = (512, 1024, 2048, 4096, 8192)
_CHOICES = {"workgroup": (128, 256, 512), "stages": (1, 2, 3, 4)}
_SCHEDULERS = ("priority", "cooperative", "round_robin")


def rounds(request: Request) -> Iterator[Round]:
    """An option that the user has set is left as it is."""
    config, nodes = request.config, request.traced.body.body
    products = [node for node in nodes if node.op is ops.DOT]
    if config.tile is None and products:
        largest = max(products, key=lambda node: evaluate(expr.product(node.shape), request.values))
        itemsize = largest.args[0].dtype.itemsize
        yield lambda best: [{"tile": (*tile, _DEPTH_BYTES // itemsize)} for tile in _product_tiles(largest, request)]
        yield lambda best: [
            {"tile": (*best["tile"][:2], depth // itemsize)} for depth in _OTHER_DEPTH_BYTES if "tile" in best
        ]
    elif config.tile is None and any(node.op is ops.STORE for node in nodes):
        is_reduced = any(node.op in (ops.REDUCE, ops.SCAN) for node in nodes)  # then a tile counts whole rows
        yield lambda best: [{"tile": tile} for tile in ((1, 4, 16) if is_reduced else _STREAMING_TILES)]
    choices = _CHOICES | ({"scheduler": _SCHEDULERS} if targets.is_amd(request.target) else {})
    for name, values in choices.items():
        if getattr(config, name) is None:
            yield lambda best, name=name, values=values: [{name: value} for value in values]  # type: ignore[misc]


def _product_tiles(product: Node, request: Request) -> list[tuple[int, int]]:
    """The few that a rough model likes best: the busiest compute unit's tiles, times one's products and loads."""
    m, n = (max(evaluate(size, request.values), 1) for size in product.shape[-2:])
    batches = max(evaluate(expr.product(product.shape), request.values) // (m * n), 1)

    def cost(tile: tuple[int, int]) -> Any:
        rows, columns = tile
        turns = cdiv(batches * cdiv(m, rows) * cdiv(n, columns), request.target.compute_units)
        return turns * (rows * columns + _LOADS_PER_PRODUCT * (rows + columns))

    most = _MOST_ACCUMULATOR_WORDS * 4 // product.dtype.itemsize
    return sorted((t for t in itertools.product(_SIDES, _SIDES) if t[0] * t[1] <= most), key=cost)[:_TILES_TRIED]
