"""Index expressions as a lane's arithmetic, in 32 bits where that is enough, and with what changes least done first."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from math import gcd
from typing import Any, NamedTuple

from rocroller.ir import dtypes, expr, ops
from rocroller.ir.dtypes import DType, bool_, int32, int64
from rocroller.ir.expr import Call, Expr, Index, Monomial, Var
from rocroller.ir.layouts import Layout
from rocroller.ir.nodes import Buffer, Node
from rocroller.passes.accesses import Indices
from rocroller.passes.expansions import lower_index_quotient
from rocroller.passes.lanes.graph import LaneBuilder, forget_after
from rocroller.passes.layouts.workgroups import Team

_CONDITIONS = frozenset({"negative", "zero", "not", "and"})
_GRAINS = (16, 8, 4, 2, 1)  # the lengths of vectors
_DIRECT = {"min": ops.MINIMUM, "max": ops.MAXIMUM, "xor": ops.XOR, "floordiv": ops.FLOOR_DIVIDE, "mod": ops.REMAINDER}


class Frame(NamedTuple):
    """The index of the element in each of a thread's slots: `first` plus one of the offsets."""

    first: tuple[Index, ...]
    offsets: Sequence[tuple[Index, ...]]

    def each(self, x: Any) -> list[Any]:
        """An expression in positions, at each slot."""
        axes = [axis for axis, at in enumerate(expr.positions(len(self.first))) if isinstance(x, Expr) and at in x.free]
        if not axes:
            return [x] * len(self.offsets)
        keys = [tuple([offset[axis] for axis in axes]) for offset in self.offsets]
        slopes: list[Any] = [expr.slope(x, expr.position(axis)) for axis in axes]

        def at(key: tuple[Index, ...]) -> Any:
            return expr.substitute(x, {expr.position(a): self.first[a] + o for a, o in zip(axes, key, strict=True)})

        if None in slopes or not expr.free_variables(slopes).isdisjoint(map(expr.position, axes)):
            values = {key: at(key) for key in set(keys)}
        else:
            base = at((0,) * len(axes))
            values = {key: expr.weighted_total((base, *key), (1, *slopes)) for key in set(keys)}
        return [values[key] for key in keys]


def _times(a: Any, b: Any) -> Any:
    return a * b


class IndexLowering:
    def __init__(self, builder: LaneBuilder, indices: Indices, team: Team) -> None:
        self.b, self.indices, self.is_host = builder, indices, indices.facts.is_host
        self.team = team
        self.thread: Index = Var("thread", 0, team.threads - 1) if team.threads > 1 else 0
        self.variables: dict[Expr, Node] = {}
        self.varying: set[Expr] = {Var("thread")}
        self.loop_variable: Var | None = None
        self._coordinates: dict[Expr, Var] = {}
        self._memo: dict[tuple[Index, DType], Node] = {}
        self.vectors: dict[tuple[Buffer, Index, Node], list[Node]] = {}  # already loaded, by offset and mask
        self.loads: dict[object, Node] = {}  # likewise, by their operands
        workgroup, workitem = Var("workgroup", 0, 2**31 - 2), Var("workitem", 0, team.workgroup - 1)
        self.variables[workgroup] = builder.emit(ops.WORKGROUP_ID, (), int32)
        self.variables[workitem] = builder.emit(ops.WORKITEM_ID, (), int32)
        self.variables[Var("thread")] = self.value(workgroup % team.cluster * team.workgroup + workitem, int32)
        self.tile = workgroup // team.cluster

    @contextmanager
    def scope(self) -> Iterator[None]:
        tables: list[dict[Any, Any]] = [self._memo, self._coordinates, self.vectors, self.loads]
        counts, variable = [len(table) for table in tables], self.loop_variable
        yield
        self.loop_variable = variable
        for table, count in zip(tables, counts, strict=True):
            forget_after(table, count)

    def frame(self, layout: Layout) -> Frame:
        return Frame(tuple(map(self.coordinate, layout.element(self.thread, 0))), layout.offsets)

    def coordinate(self, x: Index) -> Index:
        """A function of the thread as one variable, so that multiplying it by a stride is one instruction."""
        if not isinstance(x, Expr):
            return x
        step = gcd(*expr.terms_of(x).values())
        quotient = x // step
        assert isinstance(quotient, Expr)
        if quotient not in self._coordinates:
            variable = self._coordinates[quotient] = Var(f"thread{len(self.varying)}", quotient.lo, quotient.hi)
            self.variables[variable] = self.value(quotient, int32)
            self.varying.add(variable)
        return self._coordinates[quotient] * step

    def named(self, x: Index) -> Index:
        """A small number as one variable, which keeps the expressions built on it short."""
        if not isinstance(x, Expr):
            return x
        variable = Var(f"named{len(self.variables)}", x.lo, x.hi)
        self.variables[variable] = self.value(x, int32)
        if not self.varying.isdisjoint(x.free):
            self.varying.add(variable)
        return variable

    def by_thread(self, x: Index) -> tuple[Index, Index]:
        """The terms that differ between threads, and those that do not."""
        return expr.partition(x, lambda atoms: any(not self.varying.isdisjoint(atom.free) for atom in atoms))

    def by_trip(self, x: Index) -> tuple[Index, Index]:
        """The terms that change with each trip of the innermost counted loop, and those that do not."""
        return expr.partition(x, lambda atoms: any(self.loop_variable in atom.free for atom in atoms))

    def type_for(self, *numbers: Index) -> DType:
        return int32 if all(map(self.indices.fits_int32, numbers)) else int64

    def number(self, x: Any, dtype: DType) -> Node:
        """An expression converted to any type."""
        b = self.b
        if not isinstance(x, Expr):
            return b.constant(x, dtype)
        if not self.is_host(x):
            if dtype in (bool_, int32, int64):
                return self.value(x, dtype)
            return b.compute(ops.CAST, self.value(x, self.type_for(x)), dtype=dtype)
        if dtype.itemsize >= 4:
            return b.number(x, dtype)
        if dtype in dtypes.FLOATS:  # rounded once, on the host
            return b.compute(ops.CAST, b.number(expr.call(f"np.{dtype.name}", x), dtypes.float32), dtype=dtype)
        return b.compute(ops.CAST, b.number(expr.call("bool", x) if dtype == bool_ else x, int32), dtype=dtype)

    def value(self, x: Index, dtype: DType) -> Node:
        """An integer, wrapped to int32 or int64; or a condition, as bool."""
        if not isinstance(x, Expr):
            return self.b.constant(bool(x) if dtype == bool_ else _wrapped(x, dtype), dtype)
        node = self._memo.get((x, dtype))
        if node is None:
            node = self._memo[x, dtype] = self._condition(x) if dtype == bool_ else self._integer(x, dtype)
        return node

    def conditions(self, x: Index, frame: Frame) -> list[Node]:
        """A condition at each slot. An inequality becomes one value, compared with a constant for each; and slots share
        a comparison where that value moves in whole vectors."""
        b, positions = self.b, expr.positions(len(frame.first))
        if type(x) is Call and x.function == "negative" and len(frame.offsets) > 1:
            slopes = [expr.slope(x.args[0], at) for at in positions]
            if None not in slopes and any(slope != 0 for slope in slopes):
                steps = [sum(map(_times, offset, slopes)) for offset in frame.offsets]
                base = expr.substitute(x.args[0], dict(zip(positions, frame.first, strict=True)))
                if all(type(n) is int for n in (*slopes, *steps)) and not self.is_host(base):
                    base, constant = expr.partition(base, bool)
                    grain = next(n for n in _GRAINS if self.indices.is_multiple(base, n, may_guard=False))
                    steps = [(step + constant) // grain * grain for step in steps]
                    if grain > 2 and len(set(steps)) == 1:  # the same as for an access of one vector
                        return [self.value(expr.negative(base + steps[0]), bool_)] * len(steps)
                    dtype = self.type_for(base, min(steps), max(steps))

                    def is_below(limit: int) -> Node:
                        if not expr.lowest(base) < limit <= expr.highest(base):
                            return b.flag(expr.highest(base) < limit)
                        return b.pure(ops.LESS, (self.value(base, dtype), b.constant(limit, dtype)), bool_)

                    return list(map({step: is_below(-step) for step in set(steps)}.__getitem__, steps))
        return [self.value(each, bool_) for each in frame.each(x)]

    def _condition(self, x: Expr) -> Node:
        b = self.b
        function, args = (x.function, x.args) if type(x) is Call and x.function in _CONDITIONS else ("", (x,))
        if not function and self.is_host(x):
            return self.number(x, bool_)
        if function == "and":
            parts = sorted((self.value(arg, bool_) for arg in args), key=b.depth)
            return reduce(lambda p, q: b.pure(ops.AND, (p, q), bool_), parts)
        if function == "not":
            return b.pure(ops.INVERT, (self.value(args[0], bool_),), bool_)
        left, right = self.by_thread(args[0])
        if left == 0:
            left, right = expr.partition(right, bool)
        dtype = self.type_for(left, right)
        op = {"negative": ops.LESS, "zero": ops.EQUAL, "": ops.NOT_EQUAL}[function]
        return b.pure(op, (self.value(left, dtype), self.value(-right, dtype)), bool_)

    def _integer(self, x: Expr, dtype: DType) -> Node:
        b = self.b
        if x in self.variables:
            return b.compute(ops.CAST, self.variables[x], dtype=dtype)
        if type(x) is expr.Polynomial:
            return self._sum(x, dtype)
        if self.is_host(x):
            return b.number(x, dtype)
        assert type(x) is Call
        if x.function in _CONDITIONS:
            return b.compute(ops.CAST, self.value(x, bool_), dtype=dtype)
        if x.function == "select":
            return b.pure(ops.WHERE, (self.value(x.args[0], bool_), *[self.value(y, dtype) for y in x.args[1:]]), dtype)
        if x.function == "mul":
            return b.pure(ops.MULTIPLY, tuple(self.value(arg, dtype) for arg in x.args), dtype)
        exact = self.type_for(*x.args)
        return b.compute(ops.CAST, self._call(x, exact) if exact == dtype else self.value(x, exact), dtype=dtype)

    def _call(self, x: Call, dtype: DType) -> Node:
        b, (first, second) = self.b, x.args
        left = self.value(first, dtype)
        if x.function in ("floordiv", "mod") and isinstance(second, int) and second > 0 and second.bit_count() == 1:
            op, operand = (ops.AND, second - 1) if x.function == "mod" else (ops.SHIFT_RIGHT, second.bit_length() - 1)
            return b.pure(op, (left, self.value(operand, dtype)), dtype)
        if x.function not in ("floordiv", "mod") or min(expr.lowest(first), expr.lowest(second)) < 0:
            return b.compute(_DIRECT[x.function], left, self.value(second, dtype))
        divisor = b.number(second, dtype) if self.is_host(second) else self.value(second, dtype)
        quotient = lower_index_quotient(b, left, divisor, b.target, self.is_host)
        if x.function == "floordiv":
            return quotient
        return b.pure(ops.SUBTRACT, (left, b.pure(ops.MULTIPLY, (quotient, divisor), dtype)), dtype)

    def _sum(self, x: Expr, dtype: DType) -> Node:
        b, terms = self.b, expr.terms_of(x)
        parts = []
        for atoms, coefficient in terms.items():
            node = self._term(atoms, abs(coefficient), dtype)
            varies = any(not self.varying.isdisjoint(atom.free) for atom in atoms)
            parts.append((b.depth(node), varies, not atoms, coefficient < 0, repr(atoms), node))
        if () in terms and len({part[0] for part in parts}) > 1:  # added last, so that a loop's slots share the rest
            constant = terms[()]
            return b.pure(ops.ADD, (self.value(x - constant, dtype), self.value(constant, dtype)), dtype)
        parts.sort(key=lambda part: part[:5])
        is_negated, total = parts[0][3], parts[0][5]
        for _, _, _, is_negative, _, node in parts[1:]:
            args = (node, total) if is_negated and not is_negative else (total, node)
            total = b.pure(ops.ADD if is_negative == is_negated else ops.SUBTRACT, args, dtype)
            is_negated &= is_negative
        return b.pure(ops.NEGATIVE, (total,), dtype) if is_negated else total

    def _term(self, atoms: Monomial, coefficient: int, dtype: DType) -> Node:
        b = self.b
        host = expr.product(atom for atom in atoms if self.is_host(atom))
        device = [atom for atom in atoms if not self.is_host(atom)]
        order: Callable[[Expr], Any] = lambda x: (b.depth(self.value(x, dtype)), not self.varying.isdisjoint(x.free))  # noqa: E731
        factors = [b.number(host, dtype), self.value(coefficient, dtype)]
        factors += [self.value(atom, dtype) for atom in sorted(device, key=order)]
        return reduce(lambda p, q: b.pure(ops.MULTIPLY, (q, p) if p.op is ops.CONSTANT else (p, q), dtype), factors)


def _wrapped(x: int, dtype: DType) -> int:
    half = 1 << 8 * dtype.itemsize - 1
    return (x + half) % (2 * half) - half
