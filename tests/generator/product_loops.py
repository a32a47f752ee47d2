"""Long loops of products, which pipelining, Stream-K, peeled masks and folded softmaxes need before they apply."""

from tests.generator.arguments import NARROW, Argument
from tests.generator.expressions import Span, Value, extents, key_of
from tests.generator.oracle import PACKED_BITS
from tests.generator.statements import OPTIONS, Writer

_SIDES = (1, 1, 2, 16, 17, 32, 32, 40, 64, 64, 70)
_DEPTHS = (0, 16, 48, 64, 100, 128, 160, 200, 256, 288, 300, 520)
_MATRIX_TYPES = ("float16", "float16", "bfloat16", "bfloat16", "float32", "int8")
# Weights and results each round once, by half of these, and values are at most 3.
_SOFTMAX_TOLERANCES = {"float16": 2**-9, "bfloat16": 2**-6, "float32": 1e-4}


class ProductWriter(Writer):
    def resize(self, *sizes):
        self.sizes = dict(zip("MNK", sizes, strict=True))
        self.numbers |= self.sizes
        self.is_tidy |= self.chance(0.6)  # whole vectors may be copied straight to shared memory

    def share_out(self, probability):
        for option in ("stream_k", "workgroups", "stages"):
            if self.chance(probability):
                self.options[option] = self.random.choice(OPTIONS[option])

    def matrix(self, shape, dtype=None):
        """A slice of a new argument, which may be packed or lie transposed."""
        is_turned = self.chance(0.5)
        shape = shape[::-1] if is_turned else shape
        *rows, columns = extents(shape)
        if dtype in PACKED_BITS and columns % 4 == 0 and self.chance(0.7):
            name = f"a{len(self.arguments)}"
            self.arguments.append(Argument(name, (*rows, columns * PACKED_BITS[dtype] // 8), "uint8", packs=dtype))
            name = f'rr.packed({name}, "{dtype}")'
        else:
            name = self.argument(extents(shape), dtype or self.dtype).text
        return f"{name}[{key_of(shape)}]{'.T' * is_turned}"

    def scaled(self, shape, axis):
        sizes, block = list(extents(shape)), self.random.choice([32, 32, 32, 16, 128])
        data = self.matrix(shape, self.random.choice([*NARROW, "float4_e2m1fn", "float6_e3m2fn"]))
        sizes[axis] = -(-sizes[axis] // block)
        layout, name = self.random.choice("CF"), f"a{len(self.arguments)}"
        self.arguments.append(Argument(name, tuple(sizes), "float8_e8m0fnu", layout))
        keys, k = key_of(shape).split(", "), shape[axis]
        if isinstance(k, Span):
            keys[axis] = f"rr.span({k}.start // {block}, {-(-k.tile // block)}, {name}.shape[{axis}])"
        return f"rr.block_scale({data}, {name}[{', '.join(keys)}], {block}, {axis})"

    def matrix_product(self, m, n, k):
        kind, choice = self.random.randrange(10), self.random.choice
        if kind == 0:
            return f"{self.scaled((m, k), 1)} @ {self.scaled((k, n), 0)}"
        if kind == 1:
            dtype = choice(NARROW)
            return f"{self.matrix((m, k), dtype)} @ {self.matrix((k, n), choice([dtype, choice(NARROW)]))}"
        if kind == 2:
            return f'{self.matrix((m, k))} @ {self.matrix((k, n), choice([*PACKED_BITS]))}.astype("{self.dtype}")'
        a, b = self.matrix((m, k)), self.matrix((k, n))
        if kind == 3:
            a = f"np.where({self.mask(m, k)}, {a}, 0)"
        return f"({a} + 1) @ {b}" if kind == 4 else f"{a} @ {b}"

    def mask(self, m, n):
        rows, columns = (self.positions((m, n), axis) for axis in range(2))
        causal = f"({columns} <= {rows}{self.random.choice(['', '', ' + s', ' - s', ' + 100'])})"
        others = [f"({columns} < K - s)", f"({rows} < {columns})", f"({causal} & ({rows} - {columns} < 40))"]
        return self.random.choice([causal] * 3 + others)

    def long_loop(self, m, k):
        stop = self.spelled(k.extent)
        stop = self.random.choice([stop] * 4 + [f"np.minimum({m}.stop + 150, {stop})", f"{stop} - s"])
        if self.chance(0.15):
            stop = f"{self.argument((1,), 'int32').text}[0] % 3 * {self.spelled(k.extent)} // 2"
        return f"for {k} in rr.tiles({stop}, {k.tile}, {self.random.choice([0] * 5 + ['s', 16, f'{m}.start'])}):"

    def deep_product(self):
        """At the level of arrays, with several tiles along each axis."""
        choice, name = self.random.choice, self.name("v")
        shape, depth = (*choice([(), (), (), (3,)]), *(choice(_SIDES[3:]) for _ in "mn")), choice(_DEPTHS[2:])
        self.share_out(0.6)
        self.options["tile"] = choice([None, (16, 16, 16), (16, 32, 32), (32, 32, 64), (24, 20, 8)])
        if len(shape) == 2 and self.chance(0.5):
            self.dtype = choice(_MATRIX_TYPES)
            product = f"({self.matrix_product(*shape, depth)})"
        else:
            product = self.product(shape, choice([0, 0, 1]), None, depth)
        self.write(f"{name} = {product}{choice(['', '', ' * f', ' + ' + self.value(self.narrowed(shape), 0)])}")
        self.variables.append(Value(name, shape))

    def product_loop(self):
        """One or two sums of products, in one loop or in a loop each."""
        choice = self.random.choice
        self.dtype = choice(_MATRIX_TYPES)
        self.resize(choice(_SIDES), choice(_SIDES), choice(_DEPTHS))
        self.share_out(0.5)
        m, n, k = (Span(name, self.sizes[name.upper()], choice([16, 16, 24, 32, 32, 64])) for name in "mnk")
        totals = [self.name("t") for _ in range(choice([1, 1, 2]))]
        with self.block(f"for m, n in rr.grid({self.spelled_shape(extents((m, n)))}, {m.tile, n.tile}):"):
            self.scope.grid, heading = (m, n), self.long_loop(m, k)
            for total in totals:
                self.write(f'{total} = rr.full((m, n), {choice("001")}, "float32")')
            for together in [totals] if self.chance(0.5) else [[total] for total in totals]:
                with self.block(heading):
                    for total in together:
                        self.write(f"{total} += {self.matrix_product(m, n, k)}")
            self.scope.tiles += [Value(total, (m, n)) for total in totals]
            if self.chance(0.3):
                self.attempt(lambda: self.define((m, n)))
            for tile in [*self.scope.tiles]:
                out = self.argument(extents((m, n)), choice(["float32", self.dtype]), is_written=True)
                self.write(f"{out.text}[m, n] = {tile.text}")

    def attention(self):
        """Chained products with a running maximum: a softmax, or something as tangled that needs no rounding."""
        choice, is_softmax = self.random.choice, self.chance(0.7)
        self.dtype = choice(_MATRIX_TYPES[: 5 if is_softmax else 6])
        self.resize(choice(_SIDES), choice([8, 16, 16, 24, 32, 64]), choice(_DEPTHS[:-1]))
        m, k = (
            Span("m", self.sizes["M"], choice([16, 32, 48, 64])),
            Span("k", self.sizes["K"], choice([16, 16, 32, 64])),
        )
        depth = self.sizes["N"]
        if is_softmax:
            self.has_extremes, self.tolerance = False, _SOFTMAX_TOLERANCES[self.dtype]
            self.numbers["f"] = choice([0.1, 0.3, 1.0, 2.5, -0.2])
        with self.block(f"for (m,) in rr.grid(({self.spelled(m.extent)},), ({m.tile},)):"):
            self.scope.grid = (m,)
            self.write(f"queries = {self.matrix((m, depth))}")
            for name, columns, value in (("peak", 1, "-np.inf"), ("total", 1, 0), ("unfaded", 1, 0), ("acc", depth, 0)):
                self.write(f'{name} = rr.full((m, {columns}), {value}, "float32")')
            with self.block(self.long_loop(m, k)):
                self.attention_step(m, k, depth, is_softmax)
            results = {"acc / total" if is_softmax else "acc + total": depth, choice(["peak", "unfaded"]): 1}
            for text, columns in results.items():
                dtype = self.dtype if is_softmax and text != "peak" else "float32"
                self.write(f"{self.argument((m.extent, columns), dtype, is_written=True).text}[m, :] = {text}")

    def attention_step(self, m, k, depth, is_softmax):
        choice = self.random.choice
        scale = choice(["", " * f", " * f", " * 0.25", " * N**-0.5"]) if is_softmax else '.astype("float32")'
        self.write(f"x = (queries @ {self.matrix((depth, k))}){scale}")
        for _ in range(choice([0, 1, 1, 2])):
            self.write(f"x = np.where({self.mask(m, k)}, x, -np.inf)")
        self.write("higher = np.maximum(peak, x.max(1, keepdims=True))")
        if is_softmax:
            self.write(f"shift = {choice(['higher', 'np.where(higher == -np.inf, 0, higher)'])}")
            self.write("p, fade = np.exp(x - shift), np.exp(peak - shift)")
        else:
            self.write('p, fade = np.where(x > higher - 8, 1, 0).astype("float32"), higher == peak')
        self.write("total[...] = total * fade + p.sum(1, keepdims=True)")
        self.write(f'acc[...] = acc * fade + p.astype("{self.dtype}") @ {self.matrix((k, depth))}')
        self.write("unfaded += p.sum(1, keepdims=True)")
        self.write("peak[...] = higher")
