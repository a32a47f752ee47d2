"""The table of operations. `docs/ir.md` shows how they fit together.

An operation's row is all that tracing, verifying, printing and evaluating know of it. Elementwise rows carry NumPy's
name and NumPy's function; their operands all have the result's shape, so broadcasting is a VIEW."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rocroller.ir import dtypes
from rocroller.ir.dtypes import Array, DType


class Effect(enum.Enum):
    PURE = enum.auto()
    READS = enum.auto()  # may be dropped when unused, but not moved past a write
    WRITES = enum.auto()
    NESTED = enum.auto()  # whatever its regions do


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    name: str
    effect: Effect = Effect.PURE
    attributes: tuple[str, ...] = ()
    # Elementwise operations only:
    arity: int = 0
    reference: Callable[..., Any] | None = None
    result_type: Callable[[Sequence[DType]], DType] | None = None

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


TABLE: dict[str, Op] = {}


def _named(name: str) -> Op:
    return TABLE[name]


def _declare(name: str, effect: Effect = Effect.PURE, attributes: str = "", **elementwise: Any) -> Op:
    TABLE[name] = Op(name, effect, tuple(attributes.split()), **elementwise)
    return TABLE[name]


def _like_first(operands: Sequence[DType]) -> DType:
    return operands[0]


def _like_last(operands: Sequence[DType]) -> DType:
    return operands[-1]


def _boolean(operands: Sequence[DType]) -> DType:
    return dtypes.bool_


def _elementwise(
    name: str,
    arity: int,
    reference: Callable[..., Any],
    result_type: Callable[[Sequence[DType]], DType] = _like_first,
) -> Op:
    return _declare(name, arity=arity, reference=reference, result_type=result_type)


def _ufunc(ufunc: np.ufunc, result_type: Callable[[Sequence[DType]], DType] = _like_first) -> Op:
    return _elementwise(ufunc.__name__, ufunc.nin, ufunc, result_type)


def _in_higher_precision(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: np.asarray(function(*(np.asarray(arg, np.longdouble) for arg in args))).astype(args[0].dtype)


def _fma(a: Array, b: Array, c: Array) -> Any:
    if a.dtype not in dtypes.FLOATS:
        return a * b + c
    # Splitting the factors makes each partial product exact in extended precision.
    x, y, z = (np.asarray(operand, np.longdouble) for operand in (a, b, c))
    x_high, y_high = (factor * (2**38 + 1) - (factor * (2**38 + 1) - factor) for factor in (x, y))
    rounded = x * y
    lost = (x_high * y_high - rounded) + x_high * (y - y_high) + (x - x_high) * y_high + (x - x_high) * (y - y_high)
    return np.asarray(np.where(np.isfinite(lost) & (lost != 0), rounded + z + lost, rounded + z)).astype(a.dtype)


def _multiply_high(a: Array, b: Array) -> Any:
    exact = np.asarray(a).astype(object) * np.asarray(b).astype(object)
    return np.asarray(exact >> 8 * a.dtype.itemsize).astype(a.dtype)


def _flushing(function: Callable[[Any], Any]) -> Callable[[Array], Any]:
    def flush(x: Array) -> Any:
        return np.where(np.abs(x) < np.finfo(x.dtype).tiny, np.copysign(x.dtype.type(0), x), x)

    return lambda x: flush(_in_higher_precision(function)(flush(x)))


def _leading_zeros(x: Array) -> Any:
    count = np.vectorize(lambda n: 8 * x.dtype.itemsize - int(n).bit_length(), otypes=[x.dtype])
    return count(x)


# NumPy's ufuncs, on operands that are already of the loop's types: never a narrow float.

ADD, SUBTRACT, MULTIPLY, NEGATIVE, ABSOLUTE = map(_ufunc, (np.add, np.subtract, np.multiply, np.negative, np.absolute))
DIVIDE, FLOOR_DIVIDE, REMAINDER, SQRT = map(_ufunc, (np.divide, np.floor_divide, np.remainder, np.sqrt))
MINIMUM, MAXIMUM, FMIN, FMAX = (_ufunc(getattr(np, name)) for name in ("minimum", "maximum", "fmin", "fmax"))
FLOOR, CEIL, TRUNC, RINT = map(_ufunc, (np.floor, np.ceil, np.trunc, np.rint))
AND, OR, XOR, INVERT = map(_ufunc, (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert))
EQUAL, NOT_EQUAL, LESS, LESS_EQUAL, GREATER, GREATER_EQUAL = (
    _ufunc(ufunc, _boolean) for ufunc in (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
)
COMPARISONS = frozenset({EQUAL, NOT_EQUAL, LESS, LESS_EQUAL, GREATER, GREATER_EQUAL})

for _name in """
    exp exp2 expm1 log log2 log10 log1p logaddexp logaddexp2 power float_power square reciprocal cbrt hypot
    sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh deg2rad rad2deg degrees radians
    fmod fabs sign copysign heaviside nextafter spacing ldexp positive conjugate left_shift right_shift gcd lcm
""".split():  # noqa: SIM905
    _ufunc(getattr(np, _name))
for _name in ("isnan", "isinf", "isfinite", "signbit", "logical_and", "logical_or", "logical_xor", "logical_not"):
    _ufunc(getattr(np, _name), _boolean)
_ufunc(np.bitwise_count, lambda operands: dtypes.uint8)

# What NumPy lacks, or has in another form.

WHERE = _elementwise("where", 3, np.where, _like_last)
FMA = _elementwise("fma", 3, _fma)  # on integers too
ERF = _elementwise("erf", 1, _in_higher_precision(np.vectorize(math.erf, otypes=[np.float64])))
RSQRT = _elementwise("rsqrt", 1, _in_higher_precision(lambda x: 1 / np.sqrt(x)))
SIGMOID = _elementwise("sigmoid", 1, _in_higher_precision(lambda x: 1 / (1 + np.exp(-x))))
MULTIPLY_HIGH = _elementwise("multiply_high", 2, _multiply_high)  # unsigned: the upper half of the product

# Hardware primitives that expansions are written in.

SHIFT_LEFT = _elementwise("shift_left", 2, np.left_shift)  # the count, of the same type, is less than the width
SHIFT_RIGHT = _elementwise("shift_right", 2, np.right_shift)  # likewise; arithmetic where the type is signed
LEADING_ZEROS = _elementwise("leading_zeros", 1, _leading_zeros)  # of a uint32 that is not zero
# float32 only, good to 2 ULP (the logarithm: or to 2**-22 absolute). Subnormal operands and results become zero.
NATIVE_EXP2 = _elementwise("native_exp2", 1, _flushing(np.exp2))
NATIVE_LOG2 = _elementwise("native_log2", 1, _flushing(np.log2))
NATIVE_RECIPROCAL = _elementwise("native_reciprocal", 1, _flushing(np.reciprocal))
NATIVE_RSQRT = _elementwise("native_rsqrt", 1, _flushing(lambda x: 1 / np.sqrt(x)))

# Elementwise too, but the node gives the result's type.
CAST = _declare("cast", arity=1)  # as astype
BITCAST = _declare("bitcast", arity=1)  # the same bits; in a lane program, between vectors and scalars too
FIELD = _declare("field", arity=3)  # (uint8, the next uint8, uint32): the packed element that starts at that bit

# Commands, on tensors outside a grid and on tiles inside one. In an attribute, `position(axis)` is an element's index.

PARAMETER = _declare("parameter")  # stands in a region's `params`, or in a node's `results`
CONSTANT = _declare("constant", attributes="value")  # a Python number, in every element
NUMBER = _declare("number", attributes="value")  # an expression, evaluated at each element and converted
# (integer scalar): lets later expressions use its value. With `stop` and `step`, it is a multiple of step up to stop.
BIND = _declare("bind", attributes="variable")
VIEW = _declare("view", attributes="index when")  # (x): x[index]; unspecified where `when` is false
# (x, an int32 tile for each of its axes): x at those indices, and unspecified where one is out of range. Only on tiles.
# Once layouts are chosen, x is a copy in shared memory.
LOOK_UP = _declare("look_up")
# Once it is matched to an instruction, a and b may be bytes that pack the types in `formats` along the summed axis;
# and two more operands may hold their E8M0 scales, one for each 32 elements. Where the instruction's sums keep few
# bits, `longest_sum` says after how many products they must join those in float32.
DOT = _declare("dot")  # (a, b, c): a @ b + c, in c's type; all three have the same leading axes

# Both take n values of one shape, and give n `results`. Their region combines two tuples of scalars into one.
# `identity` is a tuple of numbers, or None; with one, the combination is commutative and an axis may be empty.
# A REDUCE with `best`, "maximum" or "minimum", takes values and places, and finds the first NaN or the first best.
REDUCE = _declare("reduce", attributes="axes identity")  # the results lack the axes, which are taken in C order
SCAN = _declare("scan", attributes="axis identity")  # inclusive

# An element's address is `offset`, in elements, and it is skipped (a load gives zero) where `when` is false.
# Each may take two more operands, last: int64 values that are added to the offset, and a bool mask.
# A store with `has_ragged_ends` writes one stretch of each row, which may end within vectors.
# Within a kernel, an access whose `stretch` is "body" never meets one whose is "ends".
LOAD = _declare("load", Effect.READS, "buffer offset when")  # ()
STORE = _declare("store", Effect.WRITES, "buffer offset when")  # (value)
ATOMIC = _declare("atomic", Effect.WRITES, "buffer offset when kind")  # (value), or (value, expected); gives the old
ATOMIC_KINDS = ("add", "max", "min", "and", "or", "xor", "exchange", "cas")

# Each variable runs from 0 while it is below its stop, in positive steps. Stops may use bound variables.
GRID = _declare("grid", Effect.NESTED, "variables stops steps")  # in parallel; nothing is carried
LOOP = _declare("loop", Effect.NESTED, "variable stop step")  # (*initial): params and yields are the carried values
WHILE = _declare("while", Effect.NESTED)  # (enter, *initial): the body yields (again, *carried)
BRANCH = _declare("branch", Effect.NESTED)  # (condition): two regions, whose yields are the results

# Tiles in shared memory, and the barriers between those who write and those who read. Once layouts are chosen, a VIEW
# stays within a wave's registers, a DOT has a `scheme`, and any node that uses shared memory has `shared_bytes`, and
# later an `address`.

# With no arrangement, each lane keeps its own elements, and reads them back in the same layout.
TO_SHARED = _declare("to_shared", Effect.READS, "arrangement shared_bytes")  # (tile): a copy in shared memory
FROM_SHARED = _declare("from_shared", Effect.READS, "index when")  # (copy): like VIEW, into registers
FILL_PADDING = _declare("fill_padding", attributes="axis")  # (tile): with zeros past its end along the axis
BARRIER = _declare("barrier", Effect.WRITES, "orders_global")  # shared accesses are ordered; global ones on request

# A ring holds copies of one tile for `stages` trips of a loop. The pass that makes it places its writes' barriers.
RING = _declare("ring", Effect.READS, "arrangement stages stage_bytes has_signals shared_bytes")
STAGE = _declare("stage", Effect.READS, "trip arrangement")  # (ring): that trip's copy, once it has arrived
FILL = _declare("fill", Effect.WRITES, "trip")  # (ring, tile)
FETCH = _declare("fetch", Effect.WRITES, "trip buffer array index when is_common")  # (ring): a box of a TensorMap
# (ring): starts to copy a piece of what a LOAD would give, one vector for each thread. A BARRIER with `pending` waits
# until no more than so many pieces, which make so many groups, are still on their way.
COPY = _declare("copy", Effect.WRITES, "trip buffer offset when piece ends_group")
RELEASE = _declare("release", Effect.WRITES, "trip when")  # (a loop's first ring): this wave has read those stages
RECLAIM = _declare("reclaim", Effect.WRITES, "trip when")  # (the same): waits until that trip's stages are free to fill
PUT = _declare("put", Effect.WRITES, "buffer array index")  # (copy): starts to store it as the box of a TensorMap
# (any copy): in the wave that puts, until their copies are read; or, with `until_written`, until memory has them
AWAIT_PUTS = _declare("await_puts", Effect.WRITES)
CLOSE = _declare("close", Effect.WRITES)  # (*rings): nothing more will be fetched
AWAIT_PRODUCTS = _declare("await_products", Effect.WRITES, "pending")  # all but the latest few deferred DOTs are done

# The lane program: one lane's scalars, and vectors of shape (n,) of 32-bit words. Also there: CONSTANT, the primitive
# elementwise operations on scalars, BARRIER, and WHILE and BRANCH, whose conditions are the same in a whole workgroup.

# The launch's last `producers` workitems run only `producers.producer_part`, and are not among the program's lanes.
# `resident` workgroups should fit on a compute unit.
KERNEL = _declare("kernel", Effect.NESTED, "launch")
ARGUMENT = _declare("argument", attributes="index")  # the scalar at this place in the launch's arguments
WORKGROUP_ID = _declare("workgroup_id")  # int32; launches have one dimension
WORKITEM_ID = _declare("workitem_id")  # int32
VECTOR = _declare("vector")  # (*32- or 64-bit scalars): their words, in order
EXTRACT = _declare("extract", attributes="word")  # (vector): the 32- or 64-bit scalar that starts at this word
PACK = _declare("pack")  # (2 or 4 narrow scalars): one uint32, the first in the low bits
UNPACK = _declare("unpack", attributes="item")  # (uint32): a narrow scalar, counted from the low bits
# One word is a uint32 scalar. An instruction that has scales may be given a's and b's too, each a byte.
MMA = _declare("mma", attributes="instruction")  # (a, b, c): words in, words out
SHUFFLE_XOR = _declare("shuffle_xor", attributes="mask")  # (32-bit scalar): that of lane `lane ^ mask`
SHUFFLE = _declare("shuffle")  # (32-bit scalar, int32 lane of the wave): that lane's

# They move a scalar, or 2 or 4 words, naturally aligned. A global address is the buffer's, plus two operands, plus
# `immediate`, all in bytes. The first operand is the same in a whole workgroup. Either both are int64; or both are
# int32, and in an active lane no part is negative and the access ends below 2**31.
# A load that `is_constant` reads what its kernel does not write.
GLOBAL_LOAD = _declare("global_load", Effect.READS, "buffer immediate")  # (uniform, varying, active): else zero
# A store that is `contended` may meet those of other workgroups at an address, where any one of them wins.
GLOBAL_STORE = _declare("global_store", Effect.WRITES, "buffer immediate")  # (uniform, varying, active, value)
GLOBAL_ATOMIC = _declare("global_atomic", Effect.WRITES, "buffer immediate kind")  # (the same, then expected for cas)
SHARED_LOAD = _declare("shared_load", Effect.READS, "immediate instruction")  # (int32 address); a SharedRead or None
SHARED_STORE = _declare("shared_store", Effect.WRITES, "immediate")  # (int32 address, value)
# (uniform, varying, active, address, 16 * the workitem's id): starts to move 16 bytes, or zeros, to the last two's sum
GLOBAL_TO_SHARED = _declare("global_to_shared", Effect.WRITES, "buffer immediate ends_group")

# For targets with clusters, a group instruction or a copy engine. An operand in shared memory is an int32 address.
CLUSTER_LOAD = _declare(
    "cluster_load", Effect.READS, "immediate"
)  # (address, int32 place of a workgroup in its cluster)
CLUSTER_BARRIER = _declare("cluster_barrier", Effect.WRITES, "orders_global")
# (a, b, the piece's c): done at AWAIT_PRODUCTS
GROUP_MMA = _declare("group_mma", Effect.WRITES, "scheme piece arrangements in_place")
# Begins or ends the life of those at these addresses. One copy flips each of the first kind, and all waves the second.
SIGNALS = _declare("signals", Effect.WRITES, "of_copies of_waves is_opening")
# (active, to, signal, rows, panels, *int32 index): what lies past those is unspecified. Fewer rows than the box's are
# those of the TensorMap `edge`.
# One that `is_common` is the same in workgroups 2n and 2n + 1, of an even number.
BULK_LOAD = _declare("bulk_load", Effect.WRITES, "buffer array arrangement is_common")
BULK_STORE = _declare("bulk_store", Effect.WRITES, "buffer array arrangement")  # (from, *int32 index)
RAISE_SIGNAL = _declare("raise_signal", Effect.WRITES)  # (signal, active): once for each wave
# (signal, int32 parity of the times that it flipped before). With `active` as well, only the wave that fetches waits.
AWAIT_SIGNAL = _declare("await_signal", Effect.WRITES)
