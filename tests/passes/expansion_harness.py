"""Runs expansions on the worst hardware that the primitives' descriptions allow."""

import dataclasses

import numpy as np

from rocroller.ir import dtypes, ops
from rocroller.ir.builder import Builder
from rocroller.ir.evaluate import Evaluator
from rocroller.ir.nodes import Node, parameter
from rocroller.ir.target import BASE_CASTS, BASE_PRIMITIVES, Target
from rocroller.passes.expansions import Accuracy, lower_elementwise

BARE_TARGET = Target(
    **dict.fromkeys(field.name for field in dataclasses.fields(Target))
    | {"name": "bare", "primitives": BASE_PRIMITIVES, "casts": BASE_CASTS}
)
INTEGERS = sorted(dtypes.INTEGERS, key=str)
REALS = [dtypes.float32, dtypes.float64]
_NATIVE = {
    ops.NATIVE_EXP2: np.exp2,
    ops.NATIVE_LOG2: np.log2,
    ops.NATIVE_RECIPROCAL: np.reciprocal,
    ops.NATIVE_RSQRT: lambda x: 1 / np.sqrt(x),
}


def is_primitive(node):
    if node.op is ops.CAST:
        return (node.args[0].dtype, node.dtype) in BASE_CASTS
    return not node.op.arity or (node.op, node.args[-1].dtype) in BASE_PRIMITIVES


class WorstHardware(Evaluator):
    """Has only the base primitives, errs by all that the native ones may, and saturates as it makes integers."""

    def __init__(self, known=None):
        super().__init__(known or {}, {})
        self.random = np.random.default_rng(0)

    def step(self, node):
        assert is_primitive(node), node
        super().step(node)
        args = [self.values[arg] for arg in node.args]
        if node.op in _NATIVE:
            self.values[node] = self.perturbed(node.op, args[0], self.values[node])
        elif node.op in (ops.SHIFT_LEFT, ops.SHIFT_RIGHT):
            assert np.all((args[1] >= 0) & (args[1] < 8 * node.dtype.itemsize))
        elif node.op is ops.LEADING_ZEROS:
            assert np.all(args[0] != 0)
        elif node.op is ops.CAST and node.dtype in dtypes.INTEGERS and args[0].dtype in REALS:
            limits = np.iinfo(node.dtype)
            self.values[node] = np.clip(args[0].astype(np.float64), limits.min, limits.max).astype(node.dtype)

    def perturbed(self, op, x, nearest):
        exact = _NATIVE[op](x.astype(np.longdouble))
        slack = np.maximum(2 * ulp(exact, np.float32), 2.0**-22 if op is ops.NATIVE_LOG2 else 0)
        worst = (exact + slack * self.random.choice([-1, 1], x.shape)).astype(np.float32)
        worst = np.where(abs(worst - exact) > slack, np.nextafter(worst, nearest), worst)
        return np.where(np.isfinite(nearest) & np.isfinite(worst) & (nearest != 0), worst, nearest)


def run(build, *arrays, known=None):
    """The value of the node that `build` makes from a builder and a parameter for each array."""
    builder, machine = Builder(), WorstHardware(known)
    params = [parameter(array.dtype, array.shape) for array in arrays]
    with np.errstate(all="ignore"):
        return machine.run(builder.record(params, lambda *args: [build(builder, *args)]), arrays)[0]


def expanded(name, *operands, dtype=None, accuracy=Accuracy.FULL, known=None):
    """An operation on arrays, and on NumPy scalars and host expressions, which become CONSTANTs and NUMBERs."""
    op = ops.TABLE[name]
    arrays = [operand for operand in operands if isinstance(operand, np.ndarray)]

    def build(builder, *params):
        remaining = list(params)
        args = [node_for(builder, operand, remaining) for operand in operands]
        result = dtype or op.result_type([arg.dtype for arg in args])
        node = lower_elementwise(builder, op, args, result, BARE_TARGET, accuracy, lambda number: True)
        assert node.dtype == result
        return node

    def node_for(builder, operand, remaining) -> Node:
        if isinstance(operand, np.ndarray):
            return remaining.pop(0)
        if isinstance(operand, np.generic):
            return builder.constant(operand.item(), operand.dtype, arrays[0].shape)
        return builder.number(operand, arrays[0].dtype, arrays[0].shape)

    return run(build, *arrays, known=known)


def ulp(exact, dtype):
    info = np.finfo(dtype)
    exponent = np.frexp(np.clip(abs(exact), info.tiny, info.max))[1]
    return np.ldexp(np.ones_like(exact), exponent - 1 - info.nmant)


def ulp_errors(actual, exact):
    """Infinite where a NaN, an infinity or the sign of a zero is wrong."""
    with np.errstate(all="ignore"):
        rounded = exact.astype(actual.dtype)
        errors = np.nan_to_num(abs(actual - exact) / ulp(exact, actual.dtype), nan=np.inf, posinf=np.inf)
    errors[(actual == rounded) & np.isinf(actual) | np.isnan(actual) & np.isnan(exact)] = 0
    errors[(exact == 0) & ((actual != 0) | (np.signbit(actual) != np.signbit(exact)))] = np.inf
    return errors


def assert_identical(actual, expected, label=""):
    """Zeros' signs count. NaNs' bits do not."""
    assert actual.dtype == expected.dtype
    if actual.dtype in dtypes.FLOATS:
        with np.errstate(invalid="ignore"):
            actual, expected = (
                np.where(x != x, np.nan, x.astype(np.float64)).view(np.int64) for x in (actual, expected)
            )
    np.testing.assert_array_equal(actual, expected, label)


def edges(dtype):
    if dtype == dtypes.bool_:
        return np.array([False, True])
    if dtype in dtypes.INTEGERS:
        powers = [0, 1, 2, 3, 5, 6, 7, 8, 15, 16, 24, 31, 32, 33, 53, 62, 63]
        near = [sign * (2**power + step) % 2**64 for power in powers for step in (-1, 0, 1) for sign in (1, -1)]
        return np.unique(np.array(near, np.uint64).astype(dtype))
    info = np.finfo(dtype)
    ends = [info.smallest_subnormal, info.tiny / 3, info.tiny, info.max / 3, info.max, np.inf, np.nan]
    sizes = np.array([0, 0.1, 0.5, 1 - info.epsneg, 1, 1 + info.eps, 1.5, 2, 2.5, 3, 10, np.pi, 1e10, *ends], dtype)
    return np.concatenate([sizes, -sizes])


def scattered(dtype, count, random):
    """Values of every magnitude, with floats densest where functions change their method or overflow."""
    if dtype == dtypes.bool_:
        return random.random(count) < 0.5
    bits = random.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
    if dtype in dtypes.INTEGERS:
        return bits >> (random.integers(0, 8 * dtype.itemsize, count) * (random.random(count) < 0.7)).astype(dtype)
    signs = random.choice([-1, 1], count)
    kinds = [
        np.where(np.isnan(bits), np.nan, bits),
        random.uniform(-1.2, 1.2, count),
        random.uniform(-7, 7, count),
        random.uniform(-1.6, 1.6, count) * np.finfo(dtype).maxexp,
        signs * 2 ** random.uniform(-40, 40, count),
        signs + random.normal(size=count) * 2 ** random.uniform(-30, 0, count),
        random.integers(-20, 20, count),
    ]
    return np.choose(random.integers(0, len(kinds), count), [kind.astype(dtype) for kind in kinds])


def samples(*types, count=2000, seed=0):
    """An array of each type: every combination of their edge cases, then random values."""
    random = np.random.default_rng(seed)
    grids = np.meshgrid(*map(edges, types))
    return [np.concatenate([grid.ravel(), scattered(grid.dtype, count, random)]) for grid in grids]
