"""The options that `rr.tune` tries, in rounds. Each round varies the best that the earlier ones found."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod
from typing import Any

from rocroller.compiler import targets
from rocroller.compiler.lowering import Request
from rocroller.ir import expr, ops
from rocroller.ir.expr import evaluate
from rocroller.ir.loop_costs import product_times, tile_at
from rocroller.ir.nodes import Node
from rocroller.passes.engine_loads import suits_engine
from rocroller.passes.tiling import tile_limits

type Options = dict[str, Any]
type Round = Callable[[Options], list[Options]]

_TILES_TRIED = 6
_STREAMING_TILES = (512, 1024, 2048, 4096, 8192)
_CHOICES = {"workgroup": (128, 256, 512), "stages": (1, 2, 3, 4)}
_SCHEDULERS = ("priority", "cooperative", "round_robin")


def rounds(request: Request) -> Iterator[Round]:
    """An option that the user has set is left as it is."""
    config, nodes = request.config, request.run_passes(request.context(shrink=0), "align_operands").body.body
    products = [node for node in nodes if node.op is ops.DOT]
    if config.tile is None and products:
        largest = max(products, key=lambda node: evaluate(expr.product(node.shape), request.values))
        yield lambda best: [{"tile": tile} for tile in _product_tiles(largest, request)]
        yield _other_depths
    elif config.tile is None and any(node.op is ops.STORE for node in nodes):
        is_reduced = any(node.op in (ops.REDUCE, ops.SCAN) for node in nodes)  # then a tile counts whole rows
        yield lambda best: [{"tile": tile} for tile in ((1, 4, 16) if is_reduced else _STREAMING_TILES)]
    choices: dict[str, tuple[Any, ...]] = _CHOICES | (
        {"scheduler": _SCHEDULERS} if targets.is_amd(request.target) else {}
    )
    choices |= {"stream_k": ("off", "two_tile")} if products else {}
    for name, values in choices.items():
        if getattr(config, name) is None:
            yield lambda best, name=name, values=values: [{name: value} for value in values]  # type: ignore[misc]


def _other_depths(best: Options) -> list[Options]:
    if "tile" not in best:
        return []
    *sides, depth = best["tile"]
    return [{"tile": (*sides, other)} for other in (depth // 2, depth * 2)]


def _product_tiles(product: Node, request: Request) -> list[tuple[int, int, int]]:
    """The few that the compiler's model likes best."""
    target, (*batches, m, n) = request.target, (evaluate(size, request.values) for size in product.shape)
    k, itemsize = evaluate(product.args[0].shape[-1], request.values), product.args[0].dtype.itemsize
    context = request.context(shrink=0)
    limits, chip = tile_limits(product, context, itemsize), target.chip(suits_engine([product], context))
    times = product_times(m, n, k, prod(batches), itemsize, 1, 1, *limits, 1, *chip)
    return [tile_at(place, itemsize) for place in sorted(times, key=times.__getitem__)[:_TILES_TRIED]]
