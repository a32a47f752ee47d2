"""Random lane programs whose results are exact, so that any wrong register shows."""

from functools import partial, reduce
from random import Random

import numpy as np

from rocroller.ir import dtypes, ops
from tests.amdgpu.lane_programs import Lanes, size_of

I32, U32, I64, F32, F64, BOOL = dtypes.int32, dtypes.uint32, dtypes.int64, dtypes.float32, dtypes.float64, dtypes.bool_
QUAD = "four words"
INTEGERS, REALS = (I32, U32, I64), (F32, F64)
CARRIED = (*INTEGERS, *REALS, QUAD)
ARITHMETIC = (ops.ADD, ops.ADD, ops.SUBTRACT, ops.MULTIPLY)
LOGIC = (ops.AND, ops.OR, ops.XOR, ops.XOR)
COMPARISONS = sorted(ops.COMPARISONS, key=repr)
CONSTANTS = (0, 1, 2, 3, 4, 16, 64, 65, 255, 4096, 0xFFFF, 123456789)


def kind_of(value):
    return QUAD if value.shape else value.dtype


class RandomLanes(Lanes):
    """`live` keeps about that share of all values until the end, to raise the register pressure."""

    def __init__(self, target, seed, steps=80, live=0.3):
        self.random, data = Random(seed), np.random.default_rng(seed)
        super().__init__(target, self.random.choice((1, 37, 64, 64, 100, 128, 128)), 2, 16 * 128)
        self.live, self.nesting = live, 0
        self.pool = {kind: [] for kind in (*CARRIED, BOOL)}
        self.uniform = {self.zero, self.group, self.true}
        self.memory = self.array(data.integers(0, 1 << 32, 4 * self.count + 2048, np.uint32))
        for value in (self.item, self.group, self.true, self.read(self.memory, U32, (4,))):
            self.keep(value)
        for dtype in (*INTEGERS, *REALS):
            self.keep(self.input(data.integers(-99, 99, self.count).astype(dtype)))
            for _ in range(self.random.randint(1, 4)):
                self.uniform.add(self.keep(self.scalar(self.random.randint(-50, 50), dtype)))
        self.grow(steps)
        for values in self.pool.values():
            self.output(*[value for value in values[:-1] if self.random.random() < live], values[-1])

    def keep(self, value):
        self.pool[kind_of(value)].append(value)
        if value.op.arity and self.uniform.issuperset(value.args):
            self.uniform.add(value)
        return value

    def pick(self, kind, uniform=False):
        random = self.random
        if kind in (*INTEGERS, *REALS) and random.random() < 0.15:
            constant = self.constant(random.choice(CONSTANTS) * random.choice((1, 1, -1)), kind)
            self.uniform.add(constant)
            return constant
        values = [value for value in self.pool[kind] if not uniform or value in self.uniform]
        return random.choice(values[-3:] if random.random() < 0.6 else values)

    def operands(self, kind, count):
        uniform = self.random.random() < 0.3
        return [self.pick(kind, uniform) for _ in range(count)]

    def grow(self, steps):
        makers = (
            [self.integer] * 6 + [self.real, self.real, self.reals_side_by_side] + [self.condition, self.choice] * 2
        )
        makers += [self.conversion, self.narrow, self.words, self.words, self.access, self.access, self.exchange]
        if self.workgroup % 64 == 0:
            makers += [self.product, self.product, self.shuffle]
        if self.nesting < 3:
            makers += [self.loop, self.choose_arm][self.random.random() < 0.3 * self.nesting :]
        for _ in range(steps):
            self.random.choice(makers)()

    def integer(self):
        kind = self.random.choice(INTEGERS)
        extremes = () if kind == I64 else (ops.MINIMUM, ops.MAXIMUM)
        op = self.random.choice((*ARITHMETIC, *LOGIC, *extremes, ops.SHIFT_LEFT, ops.SHIFT_RIGHT, ops.INVERT))
        args = self.operands(kind, op.arity)
        if op in (ops.SHIFT_LEFT, ops.SHIFT_RIGHT):
            bits = 8 * kind.itemsize
            varies = self.random.random() < 0.3
            args[1] = self.apply(ops.AND, args[1], bits - 1) if varies else self.random.randrange(bits)
        self.keep(self.apply(op, *args))

    def real(self):
        op = self.random.choice((*ARITHMETIC, ops.NEGATIVE, ops.ABSOLUTE, ops.FMIN, ops.FMAX, ops.FLOOR))
        kind = self.random.choice(REALS)
        if kind == F32 and self.random.random() < 0.2:
            op = self.random.choice((ops.MINIMUM, ops.MAXIMUM, ops.FMAX))
            self.keep(reduce(partial(self.apply, op), self.operands(kind, self.random.randint(2, 9))))
        self.keep(self.apply(op, *self.operands(kind, op.arity)))

    def reals_side_by_side(self):
        """What packed instructions do. The words stay small, because the bits of a NaN are not agreed on."""
        random, data = self.random, np.random.default_rng(len(self.given))
        vector = self.input(data.integers(-9, 9, (self.count, 4)).astype(F32).view(U32))
        rows = [[self.extract(vector, word, F32) for word in range(4)]]
        for _ in range(3):
            op = random.choice((*ARITHMETIC, ops.FMA, ops.NEGATIVE))
            shared = [[random.choice((self.pick(F32), rows[-1][1]))] * 4 for _ in range(op.arity)]
            operands = [random.choice((*rows, rows[-1], rows[0][::-1], each)) for each in shared]
            rows.append([self.keep(self.apply(op, *args)) for args in zip(*operands, strict=True)])

    def condition(self):
        if self.random.random() < 0.4:
            op = self.random.choice((*LOGIC, ops.INVERT))
            self.keep(self.apply(op, *self.operands(BOOL, op.arity)))
        else:
            kind = self.random.choice((*INTEGERS, *REALS))
            self.keep(self.apply(self.random.choice(COMPARISONS), *self.operands(kind, 2)))

    def choice(self):
        kind = self.random.choice((*INTEGERS, *REALS))
        self.keep(self.apply(ops.WHERE, *self.operands(BOOL, 1), *self.operands(kind, 2)))

    def conversion(self):
        source = self.random.choice(INTEGERS)
        wanted = self.random.choice(INTEGERS if source == I64 else (*INTEGERS, *REALS))
        if wanted != source:
            self.keep(self.cast(self.pick(source), wanted))

    def narrow(self):
        dtype = self.random.choice((dtypes.int8, dtypes.uint8, dtypes.int16, dtypes.uint16))
        count = 4 // dtype.itemsize

        def item():
            if self.random.random() < 0.5:
                return self.emit(ops.UNPACK, (self.pick(U32),), dtype, item=self.random.randrange(count))
            return self.cast(self.apply(ops.SHIFT_RIGHT, self.pick(I32), self.random.choice((3, 8, 16, 24))), dtype)

        self.keep(self.emit(ops.PACK, [item() for _ in range(count)], U32))
        self.keep(self.cast(item(), I32))

    def words(self):
        if self.random.random() < 0.5:
            kinds = self.random.choice(((U32,) * 4, (I32, I64, U32), (I64, I64)))
            self.keep(self.vector(*map(self.pick, kinds)))
        else:
            self.keep(self.extract(self.pick(QUAD), self.random.randrange(3), self.random.choice(INTEGERS)))

    def access(self):
        """Each workitem keeps to its own 16 bytes of global memory."""
        active, wide = self.pick(BOOL), self.random.random() < 0.3
        options = {"active": active, "wide": wide, "immediate": self.random.choice((0, 8192))}
        if self.random.random() < 0.5:
            self.keep(self.read(self.memory, U32, (4,), **options))
        elif options["immediate"] == 0:
            self.write(self.memory, self.pick(QUAD), **options)

    def exchange(self):
        value = self.pick(self.random.choice(CARRIED))
        mirrored = self.apply(ops.SUBTRACT, self.workgroup - 1, self.item)
        here, there = (self.apply(ops.MULTIPLY, lane, size_of(value)) for lane in (self.item, mirrored))
        self.emit(ops.SHARED_STORE, (here, value), immediate=0)
        self.barrier()
        self.keep(self.emit(ops.SHARED_LOAD, (there,), value.dtype, value.shape, immediate=0, instruction=None))
        self.barrier()

    def product(self):
        count = 1 << ("gfx90a", "gfx942", "gfx950").index(self.target.name)

        def factor():
            if count == 4:
                return self.pick(QUAD)
            return self.vector(self.pick(I64)) if count == 2 else self.pick(U32)

        self.keep(self.multiply(dtypes.int8, factor(), factor(), self.pick(QUAD)))

    def shuffle(self):
        x = self.pick(self.random.choice((I32, F32)))
        other = self.emit(ops.SHUFFLE_XOR, (x,), x.dtype, mask=self.random.choice((1, 2, 4, 8, 16, 32, 13, 45)))
        self.keep(self.apply(ops.ADD, x, other) if self.random.random() < 0.5 else other)

    def nested(self, params, kinds):
        outer = {kind: len(values) for kind, values in self.pool.items()}
        self.nesting += 1
        for value in params:
            self.keep(value)
        self.grow(self.random.choice((0, 3, 8, 12)))
        results = [self.pick(kind) for kind in kinds]
        self.nesting -= 1
        for kind, count in outer.items():
            del self.pool[kind][count:]
        return results

    def kinds(self):
        return self.random.choices(CARRIED, k=self.random.randint(0, 6))

    def loop(self):
        kinds = self.kinds()

        def body(trip, *carried):
            self.uniform.add(trip)
            return self.nested((trip, *carried), kinds)

        trips = self.apply(ops.AND, self.pick(I32, uniform=True), 3)
        for value in self.repeat(trips, [self.pick(kind) for kind in kinds], body):
            self.keep(value)

    def choose_arm(self):
        kinds = self.kinds()
        for value in self.branch(self.pick(BOOL, uniform=True), *[lambda: self.nested((), kinds)] * 2):
            self.keep(value)
