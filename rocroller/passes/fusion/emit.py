"""A fused kernel as a grid of tiles. Every tile has all the kernel's axes, of size 1 where it does not vary."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from math import prod
from typing import Any, Protocol

from rocroller.ir import expr, ops
from rocroller.ir.builder import Builder, Rewriter
from rocroller.ir.dtypes import DType, bool_
from rocroller.ir.expr import Index, Var
from rocroller.ir.nodes import Buffer, Node, Region, Shape, parameters_like
from rocroller.passes.fusion.axes import Tiling
from rocroller.passes.fusion.skewing import load_window, store_skewed
from rocroller.passes.fusion.terms import Fused, Term
from rocroller.passes.tiling import next_power_of_two

Values = Sequence[Node]
_PARTS_TILE = 8192  # elements of partial results that are combined at a time


class Surroundings(Protocol):
    def temporary(self, dtype: DType, shape: Shape) -> Buffer: ...
    def variable(self) -> Var: ...
    def localised(self, builder: Builder, region: Region) -> Region: ...


class Emitter:
    def __init__(self, builder: Builder, surroundings: Surroundings, kernel: Fused, tiling: Tiling) -> None:
        self.b, self.surroundings, self.kernel, self.tiling = builder, surroundings, kernel, tiling
        self.axes, self.last_tiling = sorted(tiling.sizes), tiling.combining or tiling
        self.spans: dict[int, tuple[Index, Index]] = {}  # of the axes in scope: where the tile starts, and its size
        self.values: ChainMap[Term, Any] = ChainMap()
        self.part: Var | None = None  # which part of a split axis this workgroup has
        self.partials: dict[Term, list[Buffer]] = {}
        self.scanned: dict[Term, Values] = {}  # by a loop's earlier trips
        self.varies: dict[Term, frozenset[int]] = {}
        for term in reversed(kernel.terms):
            self.varies[term] = self.axes_of(term)
        self.ends = tiling.shift.ends if tiling.shift else {}
        self.varies |= {twin: self.varies[term] for term, twin in self.ends.items()}

    def axes_of(self, term: Term) -> frozenset[int]:
        kernel = self.kernel
        if term.op is ops.DOT or term.op is ops.REDUCE:
            return frozenset(self.tiling.parallel)
        if term.op is ops.SCAN:
            return frozenset(self.axes)
        own = kernel.axes_in([*term.attrs.values(), *(term.index if term in kernel.statements else ())])
        return frozenset(own).union(*(self.varies[operand] for operand in term.operands))

    def emit(self) -> None:
        statements = self.kernel.statements[::-1]
        along_rows = [term for term in statements if not self.varies[term].isdisjoint(self.tiling.looped)]
        self.b.line = statements[-1].node.line
        waves = self.kernel.waves() if self.tiling.looped else []
        for wave in waves if self.tiling.split else ():
            self.grid(partial(self.store_partials, wave), split=True)
        self.tiling = self.last_tiling

        def write(terms: list[Term]) -> Values:
            self.compute([*_operands_of(terms), *terms])  # reads come first
            return ()

        def body() -> None:
            if not self.tiling.split:  # every pass that reads the rows comes before the one that writes them
                for wave in waves:
                    self.values.update(self.fold_rows(wave) if wave[0].op is ops.REDUCE else {})
            if along_rows:
                self.loop(self.tiling.looped, along_rows, (), lambda: write(along_rows))
            others = [term for term in statements if term not in along_rows]
            ends = [self.ends[term] for term in statements if term in self.ends]
            for terms, twins in ((_operands_of(others), _operands_of(ends)), (others, ends)):
                self.compute(terms)
                with self.at_ends():
                    self.compute(twins)

        self.grid(body, split=bool(along_rows and self.tiling.split))

    # Scopes

    def grid(self, body: Callable[[], None], split: bool) -> None:
        extents, sizes = self.kernel.extents, self.tiling.sizes
        bounds = [(self.surroundings.variable(), extents[axis], sizes[axis]) for axis in self.tiling.parallel]
        self.spans, self.values, self.part = {}, ChainMap(), None
        for axis, (start, stop, size) in zip(self.tiling.parallel, bounds, strict=True):
            self.spans[axis] = start, tile_size(start, stop, size)
        for cut, stop in self.tiling.skew.stops() if self.tiling.skew else ():
            start, extent, size = bounds[place := self.tiling.parallel.index(cut.axis)]
            self.spans[cut.axis] = start, expr.minimum(size, extent - start)
            bounds[place] = start, stop, size - cut.overlap
        for axis in {*self.kernel.inner, *self.tiling.whole} - set(self.tiling.looped):
            self.spans[axis] = 0, expr.minimum(sizes[axis], extents[axis])
            if least := self.tiling.least.get(axis):  # so that the elements before it need no masks
                self.spans[axis] = 0, expr.call("clip", extents[axis], least, sizes[axis], lo=least, hi=sizes[axis])
        if split:
            self.part = self.surroundings.variable()
            bounds.append((self.part, self.part_count, 1))
        line, region = self.b.line, self.b.record((), body)
        variables, stops, steps = zip(*bounds, strict=True) if bounds else ((), (), ())
        self.b.line = line
        hints: dict[str, Any] = {name: True for name in ("may_cluster", "is_brief") if getattr(self.tiling, name)}
        self.b.nest(ops.GRID, (), [region], variables=variables, stops=stops, steps=steps, **hints)

    @contextmanager
    def at_ends(self) -> Iterator[None]:
        """The scope of the terms in `ends`. Of a split row, they belong to the first part."""
        spans = self.spans
        if shift := self.tiling.shift:
            count = shift.count if self.part is None else expr.select(expr.zero(self.part), shift.count, 0)
            self.spans = spans | {shift.axis: (0, count)}
        yield
        self.spans = spans

    @property
    def part_count(self) -> Index:
        assert self.tiling.split is not None
        axis, length = self.tiling.split
        return expr.cdiv(self.kernel.extents[axis], length)

    def loop(self, axes: Sequence[int], terms: Sequence[Term], initial: Values, body: Callable[..., Values]) -> Values:
        """Loops over the tiles of some axes, whose body needs these terms. What does not vary is computed first."""
        if not axes:
            return body(*initial)
        axis, first, stop = axes[0], 0, self.kernel.extents[axes[0]]
        if self.part is not None and self.tiling.split and axis == self.tiling.split[0]:
            first = self.part * self.tiling.split[1]  # type: ignore[assignment]
            stop = expr.minimum(self.tiling.split[1], stop - first)
        scans = []
        for term in self.cone(terms, lambda term: self.varies[term] <= self.spans.keys()):
            if self.varies[term] <= self.spans.keys():
                self.value(term)
            elif term.op is ops.SCAN:
                scans.append(term)
        before = [value for term in scans for value in self.scanned_before(term)]
        step = self.tiling.sizes[axis]

        def trip(first: Index, stop: Index | None, variable: Index, *carried: Node) -> Values:
            self.spans[axis] = first + variable, step if stop is None else tile_size(variable, stop, step)
            self.values = self.values.new_child()
            rest = iter(carried[len(initial) :])
            self.scanned |= {term: [next(rest) for _ in term.operands] for term in scans}
            results = self.loop(axes[1:], terms, carried[: len(initial)], body)
            self.values = self.values.parents
            del self.spans[axis]
            return [*results, *(value for term in scans for value in self.scanned.pop(term))]

        carried: Values = [*initial, *before]
        if initial and axis == self.tiling.peeled:
            whole = stop // step * step
            carried = self.repeat(whole, step, carried, partial(trip, first, None), is_once=False)
            first, stop = first + whole, stop - whole  # type: ignore[assignment]
        return self.repeat(stop, step, carried, partial(trip, first, stop), axis in self.tiling.once)[: len(initial)]

    def repeat(self, stop: Index, step: int, initial: Values, trip: Callable[..., Values], is_once: bool) -> Values:
        """A loop; or its one trip alone, whose loads can then start with those around it."""
        if is_once and stop != 0:  # whose tiles count as whole
            return trip(0, *initial)
        variable = self.surroundings.variable()
        hints = {} if self.tiling.peeled is None else {"fills_gpu": True}  # so Stream-K has nothing to gain
        return self.b.loop(variable, stop, step, initial, partial(trip, variable), **hints)

    def cone(self, terms: Sequence[Term], is_leaf: Callable[[Term], bool]) -> Iterator[Term]:
        """The terms that have no value yet and that these need, operands first."""
        seen: set[Term] = set()
        pending = [(term, False) for term in reversed(terms)]
        while pending:
            term, ready = pending.pop()
            if ready:
                yield term
            elif term not in seen and term not in self.values:
                seen.add(term)
                pending.append((term, True))
                pending += [(operand, False) for operand in reversed(() if is_leaf(term) else term.operands)]

    # Tiles

    def shape(self, axes: Any) -> Shape:
        return tuple(self.spans[axis][1] if axis in axes else 1 for axis in self.axes)

    def local(self, x: Any) -> Any:
        """An expression over the kernel's axes, in the positions of a tile."""
        within = {
            expr.position(axis): span[0] + (expr.position(place) if expr.highest(span[1]) > 1 else 0)
            for place, axis in enumerate(self.axes)
            if (span := self.spans.get(axis))
        }
        return expr.substitute(x, within)

    def value(self, wanted: Term) -> Any:
        for term in self.cone([wanted], lambda term: term.op in _BUILDERS):
            if term not in self.values:
                self.b.line = term.node.line or self.b.line
                self.values[term] = _BUILDERS.get(term.op, Emitter.plain)(self, term)
        return self.values[wanted]

    def compute(self, terms: Sequence[Term]) -> None:
        for term in terms:
            self.value(term)

    def spread(self, term: Term, axes: Any) -> Node:
        return self.b.broadcast(self.value(term), self.shape(axes))

    def plain(self, term: Term) -> Node:
        if term.op is ops.VIEW:
            return self.values[term.operands[0]]  # type: ignore[no-any-return]
        if term.op is ops.PARAMETER:
            return self.values[term.operands[0]][term.attrs["place"]]  # type: ignore[no-any-return]
        if self.tiling.skew and term in self.tiling.skew.windows:
            return load_window(self, term, self.tiling.skew.windows[term])
        axes = self.varies[term]
        attrs = {name: self.local(value) for name, value in term.attrs.items()}
        if term.op is ops.NUMBER:
            return self.b.number(attrs["value"], term.node.dtype, self.shape(axes))
        if self.part is not None and term in self.kernel.statements and axes.isdisjoint(self.tiling.looped):
            attrs["when"] = expr.all_of([attrs["when"], expr.zero(self.part)])
        args = [self.spread(operand, axes) for operand in term.operands]
        if term.op is ops.STORE and self.tiling.skew:
            return store_skewed(self, term, args[0], self.tiling.skew)
        return self.b.emit(term.op, args, bool_ if term.op is ops.STORE else term.node.dtype, self.shape(axes), **attrs)

    def keep_axes(self, x: Node, axes: Sequence[int | None]) -> Node:
        """A tile with only these of the kernel's axes, in this order. None is a new axis."""
        index = [expr.position(axes.index(axis)) if axis in axes else 0 for axis in self.axes]
        return self.b.view(x, tuple(1 if axis is None else x.shape[self.axes.index(axis)] for axis in axes), index)

    def all_axes(self, x: Node, axes: Sequence[int | None]) -> Node:
        """The reverse of `keep_axes`."""
        index = [0 if axis is None else expr.position(self.axes.index(axis)) for axis in axes]
        return self.b.view(x, tuple(x.shape[axes.index(axis)] if axis in axes else 1 for axis in self.axes), index)

    def product(self, term: Term) -> Node:
        assert self.kernel.product is not None
        (m, n), k, (a, b, c) = self.kernel.product, term.attrs["axis"], term.operands

        def matrix(operand: Term, *axes: int | None) -> Node:
            return self.keep_axes(self.spread(operand, axes), axes)

        def trip(total: Node) -> Values:
            operands = matrix(a, m, k), matrix(b, k, n), total
            self.b.line = term.node.line
            return [self.b.emit(ops.DOT, operands, total.dtype, total.shape)]

        return self.all_axes(self.loop([k], [a, b], [matrix(c, m, n)], trip)[0], (m, n))

    # Reductions and scans

    def reduction(self, term: Term) -> Values:
        if term in self.partials:
            return self.combine_parts(term, self.part_count)
        if self.tiling.shift:  # so that the ends are reduced while the body is on its way
            sources = self.cone(term.operands, lambda each: each.op in _BUILDERS)
            self.compute([each for each in sources if each.op is ops.LOAD or each.op in _BUILDERS])
        return self.with_ends(term, lambda: self.reduce_inner(term, self.operands(term)))

    def operands(self, term: Term) -> Values:
        return [self.spread(operand, self.axes) for operand in term.operands]

    def with_ends(self, term: Term, reduce_body: Callable[[], Values]) -> Values:
        if not self.tiling.shift:
            return reduce_body()
        with self.at_ends():
            ends = self.reduce_inner(term, [self.spread(self.ends.get(x, x), self.axes) for x in term.operands])
        return self.combine(term, ends, reduce_body(), 1)

    def fold_rows(self, wave: Sequence[Term]) -> dict[Term, Values]:
        """One loop for all. Where the order is free, trips combine element by element, and threads meet only once."""
        if self.tiling.once.issuperset(self.tiling.looped):
            return self.reduce_one_trip(wave)
        if wave[0].node.attrs["identity"] is None:
            return {term: self.fold_in_order(term) for term in wave}
        rows, last, pieces = self.shape(self.tiling.parallel), self.tiling.looped[-1], self.tiling.pieces
        sizes = self.tiling.sizes | {last: self.tiling.sizes[last] // pieces}
        whole = tuple(sizes[axis] if axis in self.kernel.inner else n for axis, n in zip(self.axes, rows, strict=True))

        def padded(x: Node, neutral: Node) -> Node:
            at = expr.positions(len(whole))
            is_real = expr.all_of(expr.less(p, n) for p, n, own in zip(at, x.shape, whole, strict=True) if n != own)
            if is_real == 1:
                return x
            wide = self.b.view(x, whole, at, is_real)
            return self.b.apply(ops.WHERE, self.b.number(is_real, bool_, whole), wide, neutral)

        def piece(first: int) -> Values:
            start, size = span = self.spans[last]
            rest = expr.maximum(size - first, 0) if first else size
            self.spans[last], self.values = (start + first, expr.minimum(sizes[last], rest)), self.values.new_child()
            latest = [x for term in wave for x in map(padded, self.operands(term), self.identity(term, whole))]
            self.spans[last], self.values = span, self.values.parents
            return latest

        def merged(earlier: Values, later: Values) -> Values:
            pairs = zip(_by_term(wave, earlier), _by_term(wave, later), strict=True)
            return [x for (term, left), (_, right) in pairs for x in self.combine(term, left, right, 1)]

        def accumulate(*so_far: Node) -> Values:
            return reduce(merged, [piece(n * sizes[last]) for n in range(pieces)], so_far)

        initial = [x for term in wave for x in self.identity(term, whole)]
        totals = self.loop(self.tiling.looped, _operands_of(wave), initial, accumulate)
        return {term: self.with_ends(term, partial(self.reduce_inner, term, x)) for term, x in _by_term(wave, totals)}

    def reduce_one_trip(self, wave: Sequence[Term]) -> dict[Term, Values]:
        def trip(*_: Node) -> Values:
            operands = {term: self.operands(term) for term in wave}
            return [x for term in wave for x in self.reduce_inner(term, operands[term])]

        initial = [x for term in wave for x in self.identity(term)]
        totals = self.loop(self.tiling.looped, _operands_of(wave), initial, trip)
        return dict(_by_term(wave, totals))

    def fold_in_order(self, term: Term) -> Values:
        def trip(*so_far: Node) -> Values:
            earlier = expr.total(self.spans[axis][0] for axis in self.kernel.inner)
            if self.part is not None and self.tiling.split:
                earlier -= self.part * self.tiling.split[1]
            return self.combine(term, so_far, self.reduce_inner(term, self.operands(term)), expr.less(0, earlier))

        return self.loop(self.tiling.looped, term.operands, self.identity(term), trip)

    def reduce_inner(self, term: Term, values: Values) -> Values:
        if not self.kernel.inner:
            return values
        self.b.line = term.node.line
        axes = tuple(self.axes.index(axis) for axis in self.kernel.inner)
        region = self.surroundings.localised(self.b, term.node.regions[0])
        rows = [axis for axis in self.axes if axis not in self.kernel.inner]
        return [
            self.all_axes(x, rows) for x in self.b.reduce(values, combine=region, **{**term.node.attrs, "axes": axes})
        ]

    def identity(self, term: Term, shape: Shape | None = None) -> Values:
        numbers = term.node.attrs["identity"] or [0] * len(term.operands)
        shape = shape or self.shape(self.tiling.parallel)
        return [self.b.constant(number, x.dtype, shape) for number, x in zip(numbers, term.node.args, strict=True)]

    def combine(self, term: Term, earlier: Values, later: Values, any_earlier: Index) -> Values:
        """Apply the term's function to tiles. Without an identity, `earlier` means nothing unless `any_earlier`."""
        b, shape = self.b, later[0].shape
        region = self.surroundings.localised(b, term.node.regions[0])
        combined = Spreader(b, shape).spread(region, [*earlier, *later])
        if term.node.attrs["identity"] is not None:
            return combined
        return [b.apply(ops.WHERE, b.number(any_earlier, bool_, shape), *x) for x in zip(combined, later, strict=True)]

    def scan(self, term: Term) -> Values:
        values = self.operands(term)
        if not self.kernel.inner:
            return values
        (axis,) = self.kernel.inner
        place, self.b.line = self.axes.index(axis), term.node.line
        region, identity = self.surroundings.localised(self.b, term.node.regions[0]), term.node.attrs["identity"]
        values = self.b.nest(ops.SCAN, values, [region], parameters_like(values), axis=place, identity=identity)
        if self.tiling.looped:
            values = self.combine(term, self.scanned[term], values, expr.less(0, self.spans[axis][0]))
            last, index = self.tiling.sizes[axis] - 1, list[Index](expr.positions(len(self.axes)))
            index[place] = last
            is_full = expr.less(last, self.spans[axis][1])  # if not, no trip follows
            self.scanned[term] = [self.b.view(x, self.shape(self.tiling.parallel), index, is_full) for x in values]
        return values

    def scanned_before(self, term: Term) -> Values:
        return self.identity(term) if self.part is None else self.combine_parts(term, self.part)

    # Split axes

    def partial_offset(self, buffer: Buffer, part: Index) -> Index:
        """Partial results are kept by row, with the parts along whichever axis memory favours."""
        index = [part, *(self.local(expr.position(axis)) for axis in self.tiling.parallel)]
        return expr.total(at * stride for at, stride in zip(index, buffer.strides, strict=True))

    def store_partials(self, wave: Sequence[Term]) -> None:
        assert self.part is not None
        shape = self.part_count, *(self.kernel.extents[axis] for axis in self.tiling.parallel)
        for term, values in self.fold_rows(wave).items():
            self.partials[term] = [self.surroundings.temporary(value.dtype, shape) for value in values]
            for buffer, value in zip(self.partials[term], values, strict=True):
                self.b.store(buffer, value, self.partial_offset(buffer, self.part))

    def combine_parts(self, term: Term, count: Index) -> Values:
        rows, row_count = self.shape(self.tiling.parallel), prod(self.tiling.sizes[x] for x in self.tiling.parallel)
        step = min(max(_PARTS_TILE // next_power_of_two(row_count), 1), self.last_tiling.parts_at_once)
        place, fits = self.axes.index(self.kernel.inner[0]), step == self.last_tiling.parts_at_once
        is_once = fits and self.last_tiling.has_few_parts and term.node.attrs["identity"] is not None

        def trip(variable: Index, *so_far: Node) -> Values:
            shape = (*rows[:place], tile_size(variable, count, step), *rows[place + 1 :])
            part = variable + expr.position(place)
            parts = [self.b.load(buffer, shape, self.partial_offset(buffer, part)) for buffer in self.partials[term]]
            totals = self.reduce_inner(term, parts)
            return totals if is_once else self.combine(term, so_far, totals, expr.less(0, variable))

        return self.repeat(count, step, self.identity(term), trip, is_once)


def _operands_of(terms: Sequence[Term]) -> list[Term]:
    return [operand for term in terms for operand in term.operands]


def _by_term(wave: Sequence[Term], values: Values) -> list[tuple[Term, Values]]:
    rest = iter(values)
    return [(term, [next(rest) for _ in term.operands]) for term in wave]


def tile_size(start: Index, stop: Index, size: int) -> Index:
    """The true size of a tile that starts at a multiple of `size`, below `stop`."""
    return size if size == 1 or (isinstance(stop, int) and stop % size == 0) else expr.minimum(size, stop - start)


class Spreader(Rewriter):
    """Inlines a function of scalars as one of tiles."""

    def __init__(self, into: Builder, shape: Shape) -> None:
        super().__init__()
        self.region, self.line, self.shape = into.region, into.line, shape

    def spread(self, region: Region, arguments: Values) -> Values:
        self.new |= {value: self.broadcast(value, self.shape) for value in region.outer_values()}
        return self.inline(region, [self.broadcast(x, self.shape) for x in arguments])

    def rule(self, node: Node) -> Node:
        return self.add(node.copy(shape=self.shape))


_BUILDERS: dict[ops.Op, Callable[[Emitter, Term], Any]] = {
    ops.DOT: Emitter.product,
    ops.REDUCE: Emitter.reduction,
    ops.SCAN: Emitter.scan,
}
