"""Array statements, grids and explicit launches, with loops and branches nested in and around them."""

import itertools
from contextlib import contextmanager
from math import prod

import numpy as np

from tests.generator.arguments import INTEGERS, NARROW
from tests.generator.expressions import LONG_SIZES, Expressions, Misfit, Span, Value, extents, key_of, templates
from tests.generator.programs import REFUSALS, Program

TILES = (1, 2, 3, 4, 7, 8, 16, 16, 16, 24, 32, 32, 32, 48, 64, 64, 100, 128, 256, 1000)
OPTIONS = {
    "tile": (16, 64, 100, (4, 32), (16, 16), (7, 24), (16, 16, 16), (16, 32, 8), (24, 20, 8)),
    "workgroup": (40, 64, 96, 128, 128, 192, 256, 256, 256, 512, 512, 1024, (16, 8)),
    "stages": (1, 2, 3, 4),
    "scheduler": ("sequential", "round_robin", "random", "random", "cooperative", "priority"),
    "stream_k": ("off", "standard", "standard", "two_tile", "two_tile_dp_first"),
    "workgroups": (1, 2, 3, 5, 7, 16),
    "seed": (1, 2, 3),
    "math": ("exact", "fast"),
}
ROUGH = """
np.exp(X - X.max(-1, keepdims=True)) / np.exp(X - X.max(-1, keepdims=True)).sum(-1, keepdims=True); X.mean(0); X.var(-1)
X / np.sqrt((X * X).mean(-1, keepdims=True) + 1); np.tanh(X); np.log1p(abs(X)).sum(0); np.sqrt(abs(X)) / 3
"""
_MOST_TILES, _MOST_TRIPS = 24, 6


class Writer(Expressions):
    """Adds a statement at a time, and takes back any that NumPy refuses."""

    def __init__(self, random):
        super().__init__(random)
        self.lines, self.depth, self.launch, self.names = [], 0, None, itertools.count()
        self.numbers = {**self.sizes, "s": 2, "f": random.choice([0.5, -2.0, 3, np.float32(2), np.int8(-1), True])}
        self.options = {name: random.choice(values) for name, values in OPTIONS.items() if self.chance(0.25)}
        self.seed, self.written = random.randrange(1000), []
        self.tolerance = 0

    @property
    def program(self):
        options = dict(self.options)
        most_axes = 2 if np.size(options.get("tile")) == 3 and len(self.lines) > 2 else 3
        is_wide = any(len(each.shape) > most_axes for each in self.arguments)  # then the other axes make a huge tile
        if is_wide or (np.size(options.get("tile")) == 3) != any(" @ " in line for line in self.lines):
            options.pop("tile", None)
        lines, arguments = tuple(self.lines), tuple(self.arguments)
        return Program(lines, arguments, self.numbers, self.launch, options, self.seed, self.tolerance)

    def write(self, line):
        self.lines.append("    " * self.depth + line)

    def name(self, prefix):
        return f"{prefix}{next(self.names)}"

    def attempt(self, *kinds):
        """Write one statement of one of the kinds."""
        for _ in range(30):
            before = [*self.lines], [*self.arguments], [*self.written], self.scope.inner(), self.depth
            try:
                self.random.choice(kinds)()
                return self.program.expected(rehearses=True)
            except REFUSALS:
                self.lines, self.arguments, self.written, self.scope, self.depth = before
        raise Misfit

    @contextmanager
    def block(self, *heading):
        for line in heading:
            self.write(line)
        outer, self.scope, self.depth = self.scope, self.scope.inner(), self.depth + 1
        yield
        self.scope, self.depth = outer, self.depth - 1

    def expression(self, shape):
        return self.value(shape, self.random.choice([1, 1, 1, 2, 2, 3]))

    @property
    def variables(self):
        return self.scope.tiles if self.scope.grid else self.scope.tensors

    def target(self):
        found = [value for value in self.variables if value.is_writable]
        if not found:
            raise Misfit
        return self.random.choice(found + found[-1:] * 2)

    # Statements

    def define(self, shape=None):
        shape, name = self.shape() if shape is None else shape, self.name("t" if self.scope.grid else "v")
        if self.chance(0.08):
            arms = f"lambda: {self.expression(shape)}, lambda: {self.value(shape, 0)}"
            self.write(f"{name} = rr.cond({self.condition((), 1)}, {arms}).astype('{self.dtype}')")
        else:
            self.write(f"{name} = {self.expression(shape)}.copy()")
        self.variables.append(Value(name, shape))

    def part(self, shape):
        """A basic index, and the shape that it selects."""
        keys, sizes = [], []
        for size in shape:
            key = self.random.choice([":", ":", "1:", ":-1", "::2", "::-1", "s:", "0", "-1"])
            keys.append(key if isinstance(size, int) else ":")
            if ":" in keys[-1]:
                sizes.append(len(eval(f"range({size})[{key}]", {"s": 2})) if isinstance(size, int) else size)
        return ", ".join(keys) or "...", tuple(sizes)

    def view(self):
        target, name = self.target(), self.name("v")
        key, shape = self.part(target.shape)
        if not shape:
            raise Misfit  # NumPy's scalars are copies
        self.write(f"{name} = {target.text}[{key}].T")
        self.variables.append(Value(name, shape[::-1]))

    def assign(self):
        target = self.target()
        key, shape = self.part(target.shape) if self.chance(0.4) else ("...", target.shape)
        if self.chance(0.07):
            return self.write(f"{target.text}[{self.condition(target.shape, 0)}] = {self.number()}")
        operator = self.random.choice(["=", "=", "=", "+=", "+=", "-=", "*="])
        self.write(f"{target.text}[{key}] {operator} {self.expression(self.narrowed(shape))}")

    def scatter(self):
        target = self.target()
        size, rest = (*target.shape, None)[0], target.shape[1:]
        if self.chance(0.5):
            count = self.size()
            index = self.below((count,), size, 0)
            return self.write(f"np.add.at({target.text}, {index}, {self.value((count, *rest), 1)}.copy())")
        if not isinstance(size, int) or not size:
            raise Misfit
        index = f"(s - rr.arange({self.spelled(size)})) % {self.spelled(size)}"
        self.write(f"{target.text}[{index}] = {self.expression(target.shape)}")

    def accumulate(self):
        """A sum over a loop's tiles, which is the same wherever they end."""
        shape, name = self.shape(), self.name("t" if self.scope.grid else "v")
        dtype = self.random.choice(["float32", "float32", "int32", "int64", "float64"])
        self.write(f'{name} = rr.full({self.spelled_shape(shape)}, {self.random.choice("001")}, "{dtype}")')
        span = self.span("k", _MOST_TRIPS, may_be_opaque=bool(self.scope.grid))
        with self.block(self.tiles_of(span)):
            if self.chance(0.7):
                self.write(f"{name} += {self.product(shape, self.random.choice([0, 0, 1]), None, span)}")
            else:
                self.write(f"{name} += {self.value((*shape, span), 1)}.sum(-1)")
        self.variables.append(Value(name, shape))

    # Loops and branches

    def body(self):
        target = self.target()
        if self.chance(0.3):
            self.attempt(lambda: self.define(target.shape))
            self.attempt(lambda: self.write(f"{target.text}[...] = {self.variables[-1].text}"), self.assign)
        if self.depth < 3 and self.chance(0.25):
            self.attempt(self.loop, self.branch, *[self.grid] * (not self.scope.grid))
        self.attempt(self.assign, self.assign, self.assign, *[self.output, self.rewrite] * bool(self.scope.grid))

    def span(self, prefix, most, may_be_opaque):
        extent = self.random.choice(list(self.sizes.values()))
        tiles = [tile for tile in TILES if extent <= tile * most and tile <= max(4 * extent, 16)] or [extent // 3]
        return Span(
            self.name(prefix), extent, None if may_be_opaque and self.chance(0.2) else self.random.choice(tiles)
        )

    def tiles_of(self, span):
        stop, start = self.spelled(span.extent), self.random.choice([0, 0, 0, 0, 1, "s"])
        if self.chance(0.2):
            stop = f'{self.integers((), 0)}.astype("int32") * 37 % ({stop} + 1)'
        return f"for {span} in rr.tiles({stop}, {span.tile}, {start}):"

    def loop(self):
        self.target()
        kind, index = self.random.randrange(4), self.name("i")
        if kind == 0 and self.scope.grid:
            span = self.span("k", _MOST_TRIPS, may_be_opaque=False)
            with self.block(self.tiles_of(span)):
                self.scope.spans += [span] * 3
                self.scope.indices.append(f"{span}.size")
                self.body()
        elif kind == 1:
            self.write(f'{index} = rr.full((), {self.random.randrange(3)}, "int32")')
            with self.block(f"for _ in rr.{self.random.choice(['while_', 'do_while'])}(lambda: {index} < s):"):
                self.write(f"{index}[...] += 1")
                self.body()
        else:
            device = f'{self.integers((), 1)}.astype("int32") % 3' if self.chance(0.4) else "s"
            bounds = self.random.choice([device, device, "3", "0", f"1, {device} + 2", f"{device}, -1, -2"])
            with self.block(f"for {index} in rr.range({bounds}):"):
                self.scope.indices.append(index)
                self.body()

    def branch(self):
        self.target()
        test = self.condition((), 1) if self.chance(0.7) else f"{self.random.choice(self.scope.indices)} % 2 == 0"
        with self.block(f"@rr.when({test})", "def _():"):
            self.body()

    def statement(self):
        kinds = {self.define: 4, self.assign: 4, self.scatter: 0.5}
        if self.depth < 3:
            on_tiles = {self.loop: 3, self.branch: 1, self.accumulate: 2, self.rewrite: 2}
            kinds |= on_tiles if self.scope.grid else {self.loop: 1, self.branch: 0.4, self.grid: 0.7, self.view: 1}
        self.random.choices(list(kinds), kinds.values())[0]()

    # Grids. What one writes is new, so that no other tile reads it.

    def output(self):
        grid, kind = self.scope.grid, self.random.randrange(10)
        fitting = [tile.shape for tile in self.scope.tiles if sorted(map(str, grid)) == _spans_in(tile.shape)]
        shape = self.random.choice(fitting) if fitting else grid
        tensor = self.argument(extents(shape), is_written=True)
        value, own = self.value(shape, self.random.randint(0, 1)), f"{tensor.text}[{key_of(shape)}]"
        if kind < 6:
            self.write(f"{own} {'+=' if kind == 0 else '='} {value}")
            self.scope.tiles.append(Value(own, shape, is_writable=False))
        elif kind == 6:
            index = "".join(f"{self.positions(shape, axis)} - 1, " for axis in range(len(shape)))
            self.write(f"rr.store({tensor.text}, ({index}), {value}, {self.condition(shape, 0)})")
        elif kind == 7:
            axis = self.random.randrange(len(shape))
            rest = (*shape[:axis], *shape[axis + 1 :])
            tensor = self.argument(extents(rest), is_written=True)
            self.write(f"{tensor.text}[{key_of(rest)}] += {value}.sum({axis})")
        else:
            tensor = self.argument((self.random.choice([1, 3, 40]),), is_written=True)
            name = self.random.choice(["add", "add", "max", "min", *["and", "or", "xor"] * (self.dtype in INTEGERS)])
            self.write(f"rr.atomic_{name}({tensor.text}, {self.integers(shape, 0)}, {value})")
        self.written.append(tensor)

    def rewrite(self):
        """Write a tile of memory and read it again, perhaps in another order."""
        if all(tile.is_writable for tile in self.scope.tiles):
            self.output()
        own = self.random.choice([tile for tile in self.scope.tiles if not tile.is_writable])
        self.scope.tiles.append(own)
        self.write(f"{own.text} {self.random.choice(['=', '+='])} {self.expression(own.shape)}")
        self.define(own.shape)

    def spans(self, may_be_opaque):
        rank = self.random.choice([1, 1, 2, 2, 2, 3])
        spans = tuple(self.span("m", int(_MOST_TILES ** (1 / rank)), may_be_opaque) for _ in range(rank))
        self.require_fit(spans, in_grid=True)
        if prod(extents(spans)) > 2 * max(LONG_SIZES):
            raise Misfit
        return spans

    def tile_body(self, spans):
        self.scope.grid = spans
        self.scope.spans += spans
        self.scope.indices += [f"{span}.start % 5" for span in spans if span.tile]
        self.attempt(lambda: self.define(spans), self.define, self.accumulate)
        for _ in range(self.random.choice([0, 0, 1, 1, 2])):
            self.attempt(self.statement)
        if self.chance(0.6):
            self.attempt(self.output)
        for tile in self.scope.tiles:
            if tile.is_writable and not self.lines[-1].endswith(f"] = {tile.text}"):
                self.attempt(lambda: self.keep(tile))  # noqa: B023

    def keep(self, tile):
        """Store a tile whatever its shape, so that it is not dead: its sum goes where the grid's spans point."""
        grid = self.scope.grid
        axes = tuple(
            axis
            for axis, size in enumerate(tile.shape)
            if isinstance(size, Span) and (size not in grid or size in tile.shape[:axis])
        )
        kept = tuple(size for axis, size in enumerate(tile.shape) if axis not in axes)
        missing = tuple(span for span in grid if span not in kept)
        self.require_fit(missing + kept)
        dtype = self.random.choice(NARROW) if self.chance(0.1) else None
        tensor = self.argument(extents(missing + kept), dtype, is_written=True)
        self.written += [] if dtype else [tensor]
        self.write(f"{tensor.text}[{key_of(missing + kept)}] = {tile.text}{f'.sum({axes})' * bool(axes)}")

    def grid(self):
        spans, self.written = self.spans(may_be_opaque=True), []
        heading = f"rr.grid({self.spelled_shape(extents(spans))}, {tuple(span.tile for span in spans)})"
        with self.block(f"for {''.join(f'{span}, ' for span in spans)}in {heading}:"):
            self.tile_body(spans)
        self.scope.tensors += self.written

    def explicit_launch(self):
        spans = self.spans(may_be_opaque=False)
        self.launch = tuple(-(-span.extent // span.tile) + self.chance(0.2) for span in spans)
        for axis, span in enumerate(spans):
            self.write(
                f"{span} = rr.span(rr.program_id({axis}) * {span.tile}, {span.tile}, {self.spelled(span.extent)})"
            )
        self.tile_body(spans)

    def results(self):
        found = [value for value in self.scope.tensors if value.text[0] == "v"]
        results = [value.text for value in found if value is found[-1] or self.chance(0.7)]
        if found and found[-1].shape and self.chance(0.15):
            results[-1] = self.random.choice(templates(ROUGH)).replace("X", f"rough({results[-1]})")
        elif found and self.chance(0.1):
            results[-1] += f'.astype("{self.random.choice(NARROW)}")'
        self.write(f"return [{', '.join(results)}]")


def _spans_in(shape):
    return sorted(str(size) for size in shape if isinstance(size, Span))
