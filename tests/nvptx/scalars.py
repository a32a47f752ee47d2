"""PTX's instructions that each lane computes alone, as the ISA defines them."""

import ml_dtypes
import numpy as np

from rocroller.ir import ops

TYPES = {
    f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
    for letter, kind in zip("bus", "uui", strict=True)
    for size in (1, 2, 4, 8)
}
TYPES |= {f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)}
TYPES |= {"bf16": np.dtype(ml_dtypes.bfloat16), "pred": np.dtype(bool)}
TYPES |= {"e4m3": np.dtype(ml_dtypes.float8_e4m3fn), "e5m2": np.dtype(ml_dtypes.float8_e5m2)}
_COMPARISONS = {"eq": np.equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_COMPARISONS |= {"ne": lambda a, b: (a < b) | (a > b), "neu": np.not_equal}
_TO_INTEGRAL = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_PLAIN = {
    "mov": lambda a: a,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "fma": ops.FMA.reference,
    "sqrt": np.sqrt,
    "neg": np.negative,
    "abs": np.abs,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}
_APPROXIMATE = {"ex2": np.exp2, "lg2": np.log2, "rcp": np.reciprocal, "rsqrt": lambda a: 1 / np.sqrt(a)}
_U32 = TYPES["u32"]


def flushed(x):
    return np.where(np.abs(x) < np.finfo(x.dtype).tiny, np.copysign(0, x), x)


def _exactly(function, dtype):
    return lambda *xs: np.array([function(*map(int, row)) % 2**64 for row in zip(*xs, strict=True)], "u8").astype(dtype)


def _extreme(name, words):
    """-0 is less than +0."""

    def function(a, b):
        chosen = getattr(np, name + "imum" if "NaN" in words else "f" + name)(a, b)
        return np.where((a == b) & (a == 0), np.where(np.signbit(a) == (name == "min"), a, b), chosen)

    return function


def _convert(x, words, to):
    if x.dtype.kind in "iu":
        return x.astype(to)
    whole = next((_TO_INTEGRAL[word](x) for word in words if word in _TO_INTEGRAL), x)
    if to.kind not in "iu":
        return whole.astype(to)
    low, high = np.iinfo(to).min, np.iinfo(to).max
    of_nan = 1 << 8 * to.itemsize - 1 if 8 in (x.itemsize, to.itemsize) else 0
    return np.array([of_nan if y != y else int(min(max(y, low), high)) % 2**64 for y in whole.tolist()], "u8").astype(
        to
    )


def _permute(a, b, selectors):
    source = a | b << 32
    return sum((source >> 8 * (selectors >> 4 * n & 7) & 255) << 8 * n for n in range(4))


def meaning(name, words):
    """The types of an instruction's operands, and the function of them. None if it is not such an instruction."""
    named = [TYPES[word] for word in words if word in TYPES]
    if name == "cvt" and any(word.endswith("x2") for word in words):
        to, source = (TYPES[word.removesuffix("x2")] for word in words[-2:])
        if words[-1] == "f32":
            return [source] * 2, lambda high, low: np.stack([low, high], 1).astype(to).view(_U32)[:, 0]
        return [TYPES["u16"]], lambda pair: pair.view(source).astype(to).view(_U32)
    if not named:
        return None
    t = named[-1]
    bits = 8 * t.itemsize
    match name:
        case "cvt":
            return [t], lambda x: _convert(x, words, named[0])
        case "cvta":
            return [t], _PLAIN["mov"]
        case "setp":
            return [t, t, TYPES["pred"]], lambda a, b, also=True: _COMPARISONS[words[0]](a, b) & also
        case "selp":
            return [t, t, TYPES["pred"]], lambda a, b, condition: np.where(condition, a, b)
        case "shl" | "shr":  # NumPy too takes a count past the width for the width
            shift = np.left_shift if name == "shl" else np.right_shift
            return [t, _U32], lambda a, count: shift(a, np.minimum(count, bits).astype(t))
        case "mul" | "mad" if "wide" in words:
            wide = np.dtype(f"{t.kind}{2 * t.itemsize}")
            return [t, t, wide], lambda a, b, c=0: a.astype(wide) * b + c
        case "mul" if "hi" in words:
            return [t, t], _exactly(lambda a, b: a * b >> bits, t)
        case "min" | "max":
            return [t, t], _extreme(name, words) if t.kind == "f" else getattr(np, name + "imum")
        case "div" if t.kind == "f":
            return [t, t], np.divide
        case "clz":
            return [t], _exactly(lambda a: bits - a.bit_length(), _U32)
        case "bfe":
            return [t] * 3, lambda a, start, length: a << bits - start - length >> bits - length
        case "prmt":
            return [t] * 3, _exactly(_permute, t)
        case _ if name in _APPROXIMATE:
            return [t], lambda a: flushed(_APPROXIMATE[name](flushed(a).astype(np.float64)).astype(t))
    return ([t] * 3, _PLAIN[name]) if name in _PLAIN else None
