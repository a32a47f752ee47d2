"""Tile sizes that the compiler chooses. Each depends on a few classes of the sizes, so that few sizes recompile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import gcd, inf
from typing import Any

from rocroller.ir import expr, ops
from rocroller.ir.builder import ExpressionRewriter
from rocroller.ir.expr import Index, Var
from rocroller.ir.facts import spoken
from rocroller.ir.loop_costs import ROW_BYTES, deepest, tile_at
from rocroller.ir.nodes import Buffer, Node, Program
from rocroller.passes.accesses import contiguous_axis
from rocroller.passes.context import Context
from rocroller.passes.engine_loads import lines_in_row, suits_engine
from rocroller.passes.narrow.plans import product_form
from rocroller.passes.simplify import as_load

WAVES = 4  # in a workgroup, unless its tiles ask for more or fewer
LONGEST_RESIDENT_ROW = 16384  # elements in one workgroup; a longer row is read again by each loop over it
_SHORT_AXES = (4, 8, 16, 24, 32, 64, 128, 256, 512, 1024, 2048)
_BYTES_PER_LANE = 32  # in a kernel that streams: enough loads in flight, and little code
_BRIEF_PER_UNIT = 2048  # elements
_LARGE_PER_UNIT = 1 << 16
BRIEF_PER_LANE = 2
_SCALAR_DEPTH = 16  # where no matrix instruction fits, and each product is an instruction
_SCALAR_AREA = 64 * 64
_LONG = 1 << 20  # stands for an extent that the host does not know
_CHAINED_ROWS = 128


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def size_class(n: int, steps: int) -> tuple[int, int]:
    """The sizes just below n and at least n, of those that go from each power of two to the next in so many steps."""
    step = max(next_power_of_two(n) // (2 * steps), min(next_power_of_two(n), 8) // 2, 1)
    size = max(-(-n // step), 1) * step
    return size - step, size


def shrunk(size: int, context: Context, least: int = 1, every: int = 1, phase: int = 0) -> int:
    """A size, halved for one in `every` of the attempts that did not fit."""
    size = max(size >> (context.shrink + phase) // every, min(least, size))
    context.can_shrink |= size > least
    return size


def at_most(extent: Index, limit: int, context: Context) -> bool:
    facts = context.facts
    return facts.is_host(extent) and facts.prefers(expr.at_most(extent, limit), f"{spoken(extent)} is at most {limit}")


def tile_limits(product: Node, context: Context, itemsize: int, sums: int = 1) -> tuple[int, int, int]:
    """The largest area of a product's tile, where so many share the registers, and the steps of its sides."""
    target = context.target
    largest = target.unit_registers // 2 // sums // max(itemsize // 2, 1)
    step = max((row.rows for row in target.group_instructions), default=1)
    if itemsize != 2 or not suits_engine([product], context):
        return max(largest, _SCALAR_AREA), step, step
    # Operands then take no registers. Columns that lie across k come in whole panels.
    return max(largest * 9 // 8, _SCALAR_AREA), step, step if _lies_across(product) else step // 2


def product_tile(
    extents: Sequence[Index], batches: Index, products: Sequence[Node], count: int, context: Context
) -> tuple[int, int, int]:
    """The (m, n, k) tile that the model finds fastest, where `count` products share the registers."""
    target, facts, form = context.target, context.facts, product_form(products, context)
    itemsize, is_native, extents = form.itemsize, form.is_native, (*extents[:2], extents[2] // form.packing)
    largest, *steps = tile_limits(products[0], context, itemsize, count * form.sums)
    may_share = int(count == 1 and context.config.stream_k != "off")
    known = [x if facts.is_host(x) else _LONG for x in (*extents, batches)]
    limits, chip = (largest if is_native else _SCALAR_AREA, *steps), target.chip(suits_engine(products, context))
    lines = [lines_in_row(x, facts) if chip.has_engine else 1 for x in products[0].args[:2]]
    plan = expr.call("best_product_tile", *known, itemsize, *lines, *limits, may_share, *chip)
    choice = facts.example(plan)
    facts.prefers(expr.equal(plan, choice), "the same tile suits the product's sizes")
    *sides, depth = tile_at(choice, itemsize)
    rows, columns = map(max, sides, form.least)
    depth = min(depth, deepest(rows, columns, itemsize, chip.has_engine))
    if form.is_coarse and chip.has_engine and 3 * (rows + columns) * ROW_BYTES[1] <= target.shared_bytes:
        depth = ROW_BYTES[1]  # two pieces, so that one runs while the other is added
    deeper = 2 if max(form.least) > 1 and min(rows, columns) == 16 else form.packing  # lines of packed weights
    depth = gcd(depth * deeper, form.block) if is_native else _SCALAR_DEPTH
    is_crowded = 3 * (rows + columns) * depth * itemsize > target.shared_bytes
    if (
        is_crowded
        and itemsize == 2
        and target.has_direct_copies
        and not target.has_copy_engine
        and _lies_across(products[0])
    ):
        depth //= 2  # direct copies need three stages, and such an operand's cache lines stay whole
    return shrunk(rows, context, 16, 2, 1), shrunk(columns, context, 16, 2), shrunk(depth, context, min(depth, 16), 3)


def _lies_across(product: Node) -> bool:
    """Whether the right operand's elements are adjacent in memory across k."""
    load = as_load(product.args[1])
    return load is not None and contiguous_axis(load.attrs["offset"], load.shape) == len(load.shape) - 1


def _chained_tile(height: Index, batches: Index, products: Sequence[Node], context: Context) -> tuple[int, int, int]:
    """Chained products keep whole rows in each wave. Two workgroups should fit, to fill each other's gaps."""
    target, itemsize = context.target, products[0].args[0].dtype.itemsize
    rows = next((size for size in (16, 32, 64) if at_most(height, size, context)), _CHAINED_ROWS)
    count = batches * expr.cdiv(height, _CHAINED_ROWS)
    if rows == _CHAINED_ROWS and (itemsize > 2 or at_most(count, target.compute_units // 2, context)):
        rows //= 2
    step = ROW_BYTES[0] // itemsize
    if target.group_instructions and expr.highest(products[0].args[0].shape[-1]) <= step:  # they leave registers free
        step = max(step, min(2 * step, rows))  # a causal loop should end between tiles, for the copy engine
    step = shrunk(step, context, 16, 2)
    return shrunk(rows, context, 16, 2, 1), step, step


def streaming_budget(itemsize: int, context: Context) -> int:
    """The elements in a tile that is loaded, worked on and stored."""
    return shrunk(WAVES * context.target.wave * _BYTES_PER_LANE // min(itemsize, 4), context)


def is_brief(elements: Index, context: Context) -> bool:
    """Whether there is so little work that a launch lasts as long as one lane's."""
    return at_most(elements, _BRIEF_PER_UNIT * context.target.compute_units, context)


def is_large(elements: Index, context: Context) -> bool:
    """Whether there is so much work that saving some is worth more classes of sizes."""
    return not at_most(elements, _LARGE_PER_UNIT * context.target.compute_units, context)


def brief_budget(context: Context) -> int:
    return BRIEF_PER_LANE * WAVES * context.target.wave


def streaming_tile(
    extents: Sequence[Index], contiguous: int, budget: int, context: Context, shares: bool = False
) -> list[int]:
    """Share a budget of elements among axes, fastest first. The first `contiguous` are each some access's fastest.

    A short axis leaves its share to the next, or with `shares` to others that the caller has."""
    sizes = []
    if contiguous > 1:  # a transposition: both sides need whole cache lines
        budget = max(budget, shrunk(4096, context))
        shares = True
    for place, extent in enumerate(extents):
        size = min(budget, 64) if place < contiguous - 1 else budget
        if isinstance(extent, int):
            size = min(size, next_power_of_two(extent))
        elif shares or place < len(extents) - 1:
            size = next((limit for limit in _SHORT_AXES if limit < size and at_most(extent, limit, context)), size)
        sizes.append(size)
        budget = max(budget // next_power_of_two(size), 1)
    if contiguous > 1 and sizes[0] == 64:
        sizes[0] *= budget
    return sizes


def choose_tiles(program: Program, context: Context) -> Program:
    """Fix the tile sizes that the user left open."""
    if not program.tile_sizes:
        return program
    chosen: dict[Var, int] = {}
    for node in program.body.body:
        if node.regions:
            chosen |= _choose_within(node, frozenset(program.tile_sizes), context)
    chosen = dict.fromkeys(program.tile_sizes, 1) | chosen
    memo: dict[Any, Any] = {}

    def fixed(x: Any) -> Any:
        return expr.substitute(x, chosen, memo)

    buffers = {
        buffer: Buffer.allocated(buffer.name, buffer.role, buffer.dtype, tuple(map(fixed, buffer.shape)))
        for buffer in program.buffers
        if not expr.free_variables(buffer.shape).isdisjoint(chosen)
    }

    class Fixer(ExpressionRewriter):
        def add(self, node: Node) -> Node:
            moved = buffers.get(node.attrs.get("buffer"))  # type: ignore[arg-type]
            return super().add(node.with_attrs(buffer=moved) if moved else node)

    program = Fixer(fixed).run(program)
    return replace(program, buffers=tuple(buffers.get(b, b) for b in program.buffers), tile_sizes=())


def _choose_within(outer: Node, open_sizes: frozenset[Var], context: Context) -> dict[Var, int]:
    nodes = [outer, *(node for region in outer.regions for node in region.walk())]
    extents: dict[Any, Index] = {}
    for node in nodes:
        if node.op is ops.GRID:
            extents.update(zip(node.attrs["steps"], node.attrs["stops"], strict=True))
        elif node.op is ops.LOOP:
            extents[node.attrs["step"]] = node.attrs["stop"]
    chosen: dict[Var, int] = {}

    def open_in(size: Index) -> Var | None:
        return min((expr.free_variables([size]) & open_sizes) - chosen.keys(), key=repr, default=None)

    products = [node for node in nodes if node.op is ops.DOT]
    for product in products:
        m, n, k = *product.shape[-2:], product.args[0].shape[-1]
        lengths = [extents.get(open_in(size), size) for size in (m, n, k)]
        parallel = outer.attrs.get("stops", ()), outer.attrs.get("steps", ())
        batches = expr.product(stop for stop, step in zip(*parallel, strict=True) if step == 1)
        if len(products) > 1:
            rows, columns, depth = _chained_tile(lengths[0], batches, products, context)
        else:
            rows, columns, depth = product_tile(lengths, batches, products, 1, context)
        for size, choice in ((m, rows), (n, columns), (k, depth)):
            if (variable := open_in(size)) is not None:
                chosen[variable] = choice

    def known_elements(node: Node) -> float:
        bounds = [expr.highest(expr.substitute(size, chosen)) for size in node.shape if open_in(size) is None]
        return float(expr.product(max(bound, 1) for bound in bounds if bound != inf))  # type: ignore[arg-type, misc]

    accesses = [node for node in nodes if node.op in (ops.LOAD, ops.STORE, ops.ATOMIC)]
    widest = max((node.attrs["buffer"].dtype.itemsize for node in accesses), default=4)
    fastest = [
        open_in(size)
        for node in accesses
        for size, at in zip(node.shape, expr.positions(len(node.shape)), strict=True)
        if expr.slope(node.attrs["offset"], at) == 1
    ]
    whole = streaming_budget(widest, context)
    steps = outer.attrs["steps"] if outer.op is ops.GRID else [None]
    if not products and open_sizes.issuperset(steps) and is_brief(expr.product(outer.attrs["stops"]), context):
        whole = min(whole, brief_budget(context))
    # The tile with the most open axes sets the budget, then the largest.
    for node in sorted(nodes, key=lambda n: (sum(open_in(s) is not None for s in n.shape), known_elements(n)))[::-1]:
        variables = list(dict.fromkeys(v for size in reversed(node.shape) if (v := open_in(size)) is not None))
        if variables:
            variables.sort(key=lambda variable: variable not in fastest)
            budget = max(whole // next_power_of_two(int(known_elements(node))), 1)
            contiguous = sum(variable in fastest for variable in variables)
            sizes = streaming_tile([extents.get(v, _LONG) for v in variables], contiguous, budget, context)
            chosen.update(zip(variables, sizes, strict=True))
    context.notes += [f"{outer.line}: chose tiles of {size} along {extents.get(v)}." for v, size in chosen.items()]
    return chosen
