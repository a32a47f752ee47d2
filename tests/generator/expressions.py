"""Random expressions of a given shape, at either level. A shape holds ints, and inside a grid spans too."""

import re
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from tests.generator.arguments import DTYPES, INTEGERS, LAYOUTS, NARROW, Argument

SIZES = (0, 1, 1, 2, 3, 3, 4, 5, 7, 8, 8, 12, 16, 16, 17, 24, 31, 32, 33, 48, 64, 64, 65, 70, 96, 128, 130, 256)
LONG_SIZES = (520, 1000, 1024, 2050, 4096, 9001, 20_000)
MOST_IN_TENSOR, MOST_IN_TILE = 41_000, 2100

# `$A` is a value of the result's shape, `$B` one that broadcasts to it, `$I` and `$J` such integers, `$C` a condition
# and `$K` a number. `$X` is an axis, and `$P` the colons before it. `{n+1}` is a value that has that size along the
# axis, where the result has `n`, and `{+k}` one with a new axis there. `$n` and `$k` are those sizes, and `$W` is
# indices below `k`.
ELEMENTWISE = """
$A + $B; $A + $B; $B - $A; $A * $B; $A * $K + $B; $A + $K; -$A; abs($A); np.maximum($A, $B); np.minimum($B, $A)
np.fmax($A, $B); np.maximum($A, $K); np.where($C, $A, $B); np.where($C, $A, $K); np.clip($A, 1, 2); np.sign($A)
$A // 2; $A % 3; $I // $J; $I % $J; $I // 7; $I >> 1; $I << $J; $I >> $J; $I & $J; $I ^ $J; $I | 1; ~$I
$A.astype("$T"); $A.astype("$T"); $C; $C & ~$C; np.isnan($A); np.floor($A * 0.5); np.square($A); $A.astype("$T") + $B
"""
ALONG_AN_AXIS = """
np.cumsum($A, $X); np.maximum.accumulate($A, $X); np.flip($A, $X); np.roll($A, 2, $X); np.roll($A, -s, $X)
$A - $A.max($X, keepdims=True); $A + $A.sum($X, keepdims=True); $A[$P::-1]; np.cumprod($I, $X)
{n+1}[$P1:]; {n+2}[$P:-2]; {2*n}[$P::2]; {3*n}[$P::-3]; {n+2}[$Ps:]; {2*n}[$P$n:]
np.concatenate([{n//2}, {n-n//2}], $X); np.concatenate([{1}, {n-1}], $X); np.repeat({n/2}, 2, $X)
np.pad({n-3}, $D); np.pad({n-3}, $D, "edge"); np.pad({n-3}, $D, "reflect"); np.take_along_axis({k}, $W, $X)
np.take({k}, $V, $X); rr.scan(lambda p, q: np.where(q > 0, q, p), $A, $X); np.broadcast_to({1}, $S)
"""
SORTING = 'np.sort($A, $X); np.argsort($A, $X, stable=True); rr.topk({n+3}, $N, $X)[1].astype("int32")'
REDUCING = """
{+k}.sum($X); {+k}.sum($X); {+k}.max($X); {+k}.min($X); {+k}.argmax($X); {+k}.argmin($X); {+k}.any($X); {+k}.all($X)
({+k} * {+k}).sum($X); {+k}[$P0]; {+k}[$P-1]; {+k}[$P$i % $k]; np.sign({+k}).prod($X)
rr.reduce(lambda p, q: np.where(q > 1, q, p), {+k}, $X)
"""


class Misfit(Exception):
    """What was drawn does not suit the shape, so something else is drawn."""


class Span(NamedTuple):
    name: str
    extent: int
    tile: int | None  # with None, no result may depend on where the tiles end

    def __str__(self):
        return self.name


class Value(NamedTuple):
    text: str
    shape: tuple
    is_writable: bool = True


@dataclass
class Scope:
    tensors: list[Value] = field(default_factory=list)
    tiles: list[Value] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    indices: list[str] = field(default_factory=lambda: ["s"])
    grid: tuple[Span, ...] = ()

    def inner(self):
        return Scope([*self.tensors], [*self.tiles], [*self.spans], [*self.indices], self.grid)


def templates(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(";")]


def extents(shape):
    return tuple(size.extent if isinstance(size, Span) else size for size in shape)


def is_opaque(size):
    return isinstance(size, Span) and size.tile is None


def key_of(shape):
    return ", ".join(size.name if isinstance(size, Span) else ":" for size in shape) or "..."


class Expressions:
    """Arguments are made as they are needed."""

    def __init__(self, random):
        self.random, self.arguments, self.scope = random, [], Scope()
        self.dtype = random.choice((*DTYPES, "int8", "float16", "bfloat16"))  # which matrix instructions take
        self.sizes = {name: random.choice(SIZES) for name in "MNK"}
        if self.chance(0.15):
            self.sizes[random.choice("MNK")] = random.choice(LONG_SIZES)
        self.is_tidy, self.is_static, self.has_extremes = self.chance(0.3), self.chance(0.3), self.chance(0.35)

    def chance(self, probability):
        return self.random.random() < probability

    def size(self):
        choice = self.random.choice
        spans = [span for span in self.scope.spans if span.tile]
        if spans and self.chance(0.5):
            return choice(spans)
        return choice(list(self.sizes.values())) if self.chance(0.75) else choice(SIZES[:14])

    def shape(self):
        if self.scope.grid and self.chance(0.6):
            shape = [span for span in self.scope.grid if self.chance(0.85)]
            return (*shape, *[self.size()] * (len(shape) < 2 and self.chance(0.6)))
        return tuple(self.size() for _ in range(self.random.choice([0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 4])))

    def spelled(self, size):
        """A size as the program names it, at run time where it can."""
        return next((name for name, value in self.sizes.items() if value == size and not self.is_static), str(size))

    def spelled_shape(self, shape):
        return f"({''.join(self.spelled(size) + ', ' for size in shape)})"

    def argument(self, shape, dtype=None, is_written=False):
        choice = self.random.choice
        dtype = dtype or (self.dtype if self.chance(0.8) else choice(DTYPES))
        if prod(max(size, 1) for size in shape) > (MOST_IN_TENSOR if min(shape, default=1) else 1 << 20):
            raise Misfit
        layout = "C" if self.is_tidy else choice(LAYOUTS if is_written else (*LAYOUTS, "broadcast"))
        readable = {value.text for value in self.scope.tensors if value.is_writable}
        alike = [each.name for each in self.arguments if each.dtype == dtype and each.name in readable]
        overlaps = choice(alike) if alike and not (is_written and self.scope.grid) and self.chance(0.25) else None
        name = f"a{len(self.arguments)}"
        self.arguments.append(Argument(name, shape, dtype, layout, self.has_extremes and self.chance(0.6), overlaps))
        return Value(name, shape, layout != "broadcast")

    def tensor(self, shape, dtype=None):
        known = [value for value in self.scope.tensors if value.shape == shape]
        if known and not dtype and self.chance(0.7):
            return self.random.choice(known + known[-1:] * 2).text
        self.scope.tensors.append(self.argument(shape, dtype))
        return self.scope.tensors[-1].text

    def positions(self, shape, axis):
        size = shape[axis]
        indices = f"{size}.index" if isinstance(size, Span) else f"rr.arange({self.spelled(size)})"
        return f"{indices}[{', '.join(':' if each == axis else 'None' for each in range(len(shape)))}]"

    def leaf(self, shape, dtype):
        tiles = [value for value in self.scope.tiles if value.shape == shape]
        if tiles and not dtype and self.chance(0.7):
            return self.random.choice(tiles + tiles[-1:]).text
        if len(shape) == 2 and self.chance(0.2):
            return self.leaf(shape[::-1], dtype) + ".T"
        if shape and self.chance(0.08):
            shifts = [self.random.choice(["", "", " + 1", " - s", " * 2"]) for _ in shape]
            index = "".join(f"{self.positions(shape, axis)}{shift}, " for axis, shift in enumerate(shifts))
            rest = self.random.choice(["", ", other=1", f", {self.condition(shape, 0)}, 1"])
            return f"rr.load({self.tensor(extents(shape), dtype)}, ({index}){rest})"
        if self.scope.grid and self.chance(0.1):
            rows = self.random.choice([3, 8])
            row = self.random.choice([f"{self.random.choice(self.scope.indices)} % {rows}", self.below((), rows, 0)])
            return f"{self.tensor((rows, *extents(shape)), dtype)}[{row}, {key_of(shape)}]"
        if self.chance(0.04):
            return f'{self.narrow(shape)}.astype("{dtype or self.dtype}")'
        name = self.tensor(extents(shape), dtype)
        return f"{name}[{key_of(shape)}]" if self.scope.grid else name

    def narrow(self, shape, dtype=None):
        """Floats of 8 bits or fewer, which are only cast or multiplied as matrices."""
        self.require_fit(shape)
        is_turned, dtype = self.chance(0.4), dtype or self.random.choice(NARROW)
        shape = shape[::-1] if is_turned else shape
        return f"{self.argument(extents(shape), dtype).text}[{key_of(shape)}]{'.T' * is_turned}"

    def integers(self, shape, depth):
        return self.value(shape, depth, self.dtype if self.dtype in INTEGERS else self.random.choice(INTEGERS))

    def below(self, shape, size, depth):
        if not isinstance(size, int) or not size:
            raise Misfit
        wraps = self.random.choice(["", "", f" - {self.spelled(size)}"])
        return f'({self.integers(shape, depth)}.astype("int32") % {self.spelled(size)}{wraps})'

    def condition(self, shape, depth):
        comparison = self.random.choice(["<", "<=", ">", ">=", "==", "!="])
        if len(shape) == 2 and self.chance(0.25):
            return f"({self.positions(shape, 0)} {comparison} {self.positions(shape, 1)} + s)"
        other = self.value(self.narrowed(shape), 0) if self.chance(0.5) else self.number()
        return f"({self.value(shape, depth)} {comparison} {other})"

    def number(self):
        return self.random.choice(["0", "1", "2", "3", "f", self.scope.indices[-1], "s"])

    def narrowed(self, shape):
        if self.chance(0.55):
            return shape
        return tuple(1 if self.chance(0.3) else size for size in shape[self.random.randint(0, len(shape)) :])

    def require_fit(self, shape, in_grid=False):
        largest = [(size.tile or 16) if isinstance(size, Span) else max(size, 1) for size in shape]
        if prod(largest) > (MOST_IN_TILE if in_grid or self.scope.grid else MOST_IN_TENSOR):
            raise Misfit
        return largest

    def value(self, shape, depth, dtype=None):
        """With a dtype, the leaves have it."""
        if any(isinstance(size, int) and size < 0 for size in shape) or len(shape) > 5:
            raise Misfit
        largest = self.require_fit(shape)
        if sum(map(is_opaque, shape)) > len(set(filter(is_opaque, shape))):
            raise Misfit
        if depth <= 0 or self.chance(0.1):
            return self.leaf(shape, dtype)
        kinds = {ELEMENTWISE: 10, ALONG_AN_AXIS: 5, REDUCING: 5, SORTING: 0.3, self.product: 4, self.reshaped: 2}
        (kind,) = self.random.choices(list(kinds), kinds.values())
        if callable(kind):
            return kind(shape, depth - 1, dtype)
        axis = self.random.randint(0, max(len(shape) - (kind is not REDUCING), 0))
        if kind in (ALONG_AN_AXIS, SORTING) and (not shape or is_opaque(shape[axis])):
            kind = ELEMENTWISE
        if kind is SORTING and largest[axis] > 70 and prod(largest) > 5000:
            raise Misfit
        return f"({self.filled(self.random.choice(templates(kind)), shape, axis, depth - 1, dtype)})"

    def filled(self, template, shape, axis, depth, dtype):
        n, k = (*shape, None)[axis], self.size()
        depths = iter([depth, *[self.random.randint(0, depth) // 2] * 9])  # one deep operand keeps programs small

        def whole(size):
            if not isinstance(size, int):
                raise Misfit
            return size

        def operand(text):
            if text == "+k":
                return self.value((*shape[:axis], k, *shape[axis:]), next(depths), dtype)
            size = eval(text, {"n": whole(n), "k": whole(k) if text == "k" else None})
            if size % 1:
                raise Misfit
            return self.value((*shape[:axis], int(size), *shape[axis + 1 :]), next(depths), dtype)

        fillers = {
            "A": lambda: self.value(shape, next(depths), dtype),
            "B": lambda: self.value(self.narrowed(shape), next(depths), dtype),
            "I": lambda: self.integers(shape, next(depths)),
            "J": lambda: self.integers(self.narrowed(shape), next(depths)),
            "C": lambda: self.condition(shape, next(depths)),
            "K": self.number,
            "T": lambda: dtype or self.random.choice(DTYPES),
            "X": lambda: str(axis),
            "P": lambda: ":, " * axis,
            "D": lambda: str([(1, 2) if each == axis else (0, 0) for each in range(len(shape))]),
            "S": lambda: self.spelled_shape(tuple(map(whole, shape))),
            "W": lambda: self.below(shape, k, 0),
            "V": lambda: self.below((n,), k, 0),
            "N": lambda: str(whole(n)),
            "n": lambda: self.spelled(whole(n)),
            "k": lambda: self.spelled(whole(k) or whole(None)),
            "i": lambda: self.random.choice(self.scope.indices),
        }
        return re.sub(r"\$(\w)|{(.*?)}", lambda m: fillers[m[1]]() if m[1] else operand(m[2]), template)

    def product(self, shape, depth, dtype, k=None):
        k = self.size() if k is None else k
        if len(shape) < 2:
            shapes = [(*shape, k), (k,)] if self.chance(0.5) else [(k,), (k, *shape)]
        else:
            shapes = [(*shape[:-1], k), (*shape[: -2 if self.chance(0.6) else 0], k, shape[-1])]
        if not dtype and self.chance(0.15):
            types = self.random.choice([[self.random.choice(NARROW)] * 2] * 2 + [[None] * 2])
            return f"({' @ '.join(map(self.narrow, shapes, types))})"
        depths = self.random.sample([depth, 0], 2)
        return f"({' @ '.join(self.value(*each, dtype) for each in zip(shapes, depths, strict=True))})"

    def reshaped(self, shape, depth, dtype):
        kind, rank = self.random.randrange(6), len(shape)
        if kind == 0 and rank > 1:
            order = self.random.sample(range(rank), rank)
            back = [order.index(axis) for axis in range(rank)]
            return f"{self.value(tuple(shape[axis] for axis in order), depth, dtype)}.transpose({back})"
        if kind == 1 and rank:
            axis = self.random.randrange(rank)
            return (
                f'({self.positions(shape, axis)}.astype("{dtype or self.dtype}") + {self.value(shape, depth, dtype)})'
            )
        if kind == 2:
            axes = sorted(self.random.sample(range(rank + 2), 2))
            wider = list(shape)
            for axis in axes:
                wider.insert(axis, self.size())
            return f"{self.value(tuple(wider), depth, dtype)}.{self.random.choice(['sum', 'max'])}({tuple(axes)})"
        if not all(isinstance(size, int) for size in shape) or not rank:
            return self.value(shape, depth, dtype)
        if kind == 3 and rank > 1:
            return f"np.{self.random.choice(['tril', 'triu'])}({self.value(shape, depth, dtype)}, 1)"
        parts = [part for part in (2, 3, 4, 8, 16) if prod(shape) % part == 0]
        source = self.random.choice([(prod(shape),), shape[::-1], *[(prod(shape) // part, part) for part in parts]])
        return f"{self.value(source, depth, dtype)}.reshape({self.spelled_shape(shape)})"
