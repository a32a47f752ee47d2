"""How a target multiplies two factors: in which types, and where each scale is applied."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

from rocroller.ir import dtypes, expr
from rocroller.ir.dtypes import DType
from rocroller.ir.nodes import Node
from rocroller.ir.target import SCALE_BLOCK
from rocroller.passes.context import Context
from rocroller.passes.narrow.factors import Factor, factors_of, holds

_LONG_BLOCK = 128  # whose products hide the scaling of their results
COARSE_DEPTH = 128  # of sums with few bits, before they join those in float32: as in cuBLAS
_WIDENED_ROWS = 64  # of packed weights in a tile: with fewer, the other operand is most of what it loads
_SHORTEST_BLOCK = 16  # that is worth a product of its own
_LONGEST_EXACT_SUM = 2**17 - 1  # of int8 products in an int32


class Place(enum.Enum):
    """Where a scale is applied."""

    NOWHERE = enum.auto()  # there is none
    INSTRUCTION = enum.auto()
    OPERAND = enum.auto()  # which a 16-bit float holds exactly
    RESULT = enum.auto()  # of a product that is no deeper than a block


class Plan(NamedTuple):
    types: tuple[DType, DType]  # in which the data are multiplied
    places: tuple[Place, Place]
    is_coarse: bool = False  # the instruction's own sums keep fewer bits than float32, so they must be short


class ProductForm(NamedTuple):
    """What the choice of a tile needs to know of a kernel's products."""

    itemsize: int  # of the widest operand
    is_native: bool  # a matrix instruction multiplies it
    packing: int = 1  # elements along the summed axis in each item
    block: int = 0  # which a tile's depth should divide
    sums: int = 1  # tiles of them that one product keeps in registers
    least: tuple[int, int] = (1, 1)  # rows and columns
    is_coarse: bool = False


def _significant_bits(dtype: DType) -> int:
    if dtype in dtypes.FLOATS:
        return dtypes.float_format(dtype).fraction + (dtype != dtypes.float8_e8m0fnu)
    return dtypes.PACKED_WIDTHS.get(dtype, 8 * dtype.itemsize)


def _fits_bfloat16(x: Factor) -> bool:
    """Whether the scaled elements do. It has float32's range, so only their bits count."""
    if x.scale is None or not holds(dtypes.bfloat16, x.dtype):
        return holds(dtypes.bfloat16, x.dtype)
    return _significant_bits(x.dtype) + _significant_bits(x.scale.node.dtype) <= 8


def _suits_instruction(x: Factor) -> bool:
    return x.scale is not None and x.scale.node.dtype == dtypes.float8_e8m0fnu and x.block % SCALE_BLOCK == 0


def must_widen(dtype: DType, context: Context) -> bool:
    """Whether operands of a type are multiplied as float32, so that their subnormal numbers count."""
    is_half = dtype in (dtypes.float16, dtypes.bfloat16)
    return is_half and context.target.flushes_halves and context.config.math == "exact"


def plan_product(product: Node, factors: Sequence[Factor], context: Context) -> Plan | None:
    """None where a product is best left in the type that it has."""
    target, (a, b) = context.target, factors
    pair = a.dtype, b.dtype
    if product.dtype not in (dtypes.float32, dtypes.int32) or not any(
        x.scale or x.dtype.itemsize == 1 for x in factors
    ):
        return None

    def placed(inner: Place, is_inner: Sequence[bool]) -> tuple[Place, Place]:
        first, second = (
            Place.NOWHERE if x.scale is None else inner if inside else Place.RESULT
            for x, inside in zip(factors, is_inner, strict=True)
        )
        return first, second

    threads = prod(context.config.workgroup_shape or [0])
    instructions = target.matrix_instructions if threads % target.wave == 0 else ()
    if any(row.scales and row.operands == pair for row in instructions):
        return Plan(pair, placed(Place.INSTRUCTION, list(map(_suits_instruction, factors))))
    # Short blocks would leave the matrix unit waiting for the scaling of its results.
    widens = [x.scale is not None and 0 < x.block < _LONG_BLOCK and _fits_bfloat16(x) for x in factors]
    outside = placed(Place.RESULT, [False, False])
    if not any(widens):
        if all(holds(dtypes.int8, dtype) for dtype in pair) and _sums_exactly(product, factors, context):
            return Plan((dtypes.int8, dtypes.int8), outside)
        shared = [(x, x) for x, y in (pair, pair[::-1]) if holds(x, y)]
        for types in (each for each in (pair, *shared) if each[0] in dtypes.MINIFLOATS):
            if any(row.operands == types for row in instructions):
                return Plan(types, outside)
            if _suits_group(product, types, threads, context):
                return Plan(types, outside, is_coarse=context.config.math != "fast")
    for wide in (dtypes.bfloat16, dtypes.float16) if product.dtype == dtypes.float32 else ():
        if all(holds(wide, dtype) for dtype in pair) and not must_widen(wide, context):
            return Plan((wide, wide), placed(Place.OPERAND, widens) if wide == dtypes.bfloat16 else outside)
    return None


def _sums_exactly(product: Node, factors: Sequence[Factor], context: Context) -> bool:
    """Whether integer sums serve: those that the program asked for, or those that are scaled before they can wrap."""
    if product.dtype == dtypes.int32:
        return True
    depth, facts = product.args[0].shape[-1], context.facts
    if any(x.dtype in dtypes.FLOATS for x in factors) or not any(x.scale for x in factors):
        return False
    is_short = expr.at_most(depth, _LONGEST_EXACT_SUM)
    return any(x.block for x in factors) or (facts.is_host(is_short) and facts.holds(is_short, "sums fit in int32"))


def _suits_group(product: Node, pair: tuple[DType, DType], threads: int, context: Context) -> bool:
    rows = product.shape[-2]
    return context.config.math != "exact" and any(
        row.operands == pair and 2 * expr.highest(rows) > row.rows and threads % row.threads == 0
        for row in context.target.group_instructions
    )


def product_form(products: Sequence[Node], context: Context) -> ProductForm:
    forms = [_form(product, context) for product in products]
    widest = max(forms, key=lambda form: form.itemsize / form.packing)
    if prod(context.config.workgroup_shape or (0,)) % context.target.wave:  # matrix instructions take whole waves
        widest = widest._replace(is_native=False)
    return widest._replace(block=gcd(*[form.block for form in forms]), sums=max(form.sums for form in forms))


def _form(product: Node, context: Context) -> ProductForm:
    factors, operand = factors_of(product), product.args[0].dtype
    if plan := plan_product(product, factors, context):
        block = gcd(*[x.block for x, place in zip(factors, plan.places, strict=True) if place is Place.RESULT])
        if block % _SHORTEST_BLOCK == 0:
            in_pairs = all(
                x.is_packed and dtypes.PACKED_WIDTHS.get(t) == 4 for x, t in zip(factors, plan.types, strict=True)
            )
            rows, columns = (_WIDENED_ROWS if x.is_packed and plan.types[0].itemsize > 1 else 1 for x in factors)
            sums = 1 + bool(plan.is_coarse or (block and not _scales_in_place(factors, plan, context)))
            return ProductForm(plan.types[0].itemsize, True, 1 + in_pairs, block, sums, (rows, columns), plan.is_coarse)
    operand = dtypes.float32 if must_widen(operand, context) else operand
    return ProductForm(operand.itemsize, any(row.operand == operand for row in context.target.matrix_instructions))


def _scales_in_place(factors: Sequence[Factor], plan: Plan, context: Context) -> bool:
    """Whether each block's results join the sums as they come. With a factor for each element, those need the room."""
    by_row = [
        x.scale and place is Place.RESULT and x.scale.block(expr.position(2 * len(x.data.place) - 3 - x.axis)) == 1
        for x, place in zip(factors, plan.places, strict=True)
    ]
    return context.target.scales_in_turns and not all(by_row)
