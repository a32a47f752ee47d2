"""Grouping array statements into kernels, and deciding which values each kernel computes for itself.

The walk goes backwards, so when it meets a node it knows every index at which some kernel wants that node. It either
computes the node at those indices, inside those kernels, or cuts: a kernel of its own stores it in a temporary."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from rocroller.ir import expr, ops
from rocroller.ir.dtypes import DType
from rocroller.ir.expr import Expr, Index
from rocroller.ir.facts import spoken
from rocroller.ir.limits import is_deep
from rocroller.ir.nodes import Buffer, Node, Region, Role, Shape
from rocroller.passes.aliasing import Aliasing, written_by
from rocroller.passes.fusion.cuts import cuts_around_products, is_inline
from rocroller.passes.fusion.terms import Fused, Rows, Term

_MOST_REPEATS = 4  # of one elementwise value, at different indices or in different kernels
_MOST_COPIES = 32  # of its code, where each is for different elements
_MOST_TESTED = 8  # values behind a check, among which to look for one that a kernel computes
_AXES = frozenset(expr.positions(64))
_LEAVES = (ops.CONSTANT, ops.NUMBER)
Place = tuple[Fused, tuple[Index, ...], Index]  # a kernel, an index and a mask
Demands = dict[Place, Term]


def _index_over(shape: Shape, axes: Sequence[int]) -> tuple[Index, ...]:
    remaining = iter(axes)
    return tuple(0 if size == 1 else expr.position(next(remaining)) for size in shape)


def _without(items: tuple[Index, ...], axis: int, instead: int) -> tuple[Index, ...]:
    return *items[:axis], instead, *items[axis + 1 :]


def _long(shape: Shape) -> list[Index]:
    return [size for size in shape if size != 1]


def _places_within(part: Sequence[Index], whole: Sequence[Index]) -> list[int] | None:
    """Where each size of `part` stands in `whole`, in order."""
    remaining = iter(enumerate(whole))
    places = [next((place for place, other in remaining if other == size), -1) for size in part]
    return None if -1 in places else places


def _repeats(index: Sequence[Index]) -> bool:
    """Whether many places in a kernel may want one element, as when it is broadcast and then reshaped."""
    moving = [at for at in index if isinstance(at, Expr)]
    return any(expr.slope(at, axis) is None or len(at.free & _AXES) > 1 for at in moving for axis in at.free & _AXES)


class Partition:
    """The steps of a region of array statements: kernels, and the grids and control flow that the user wrote."""

    def __init__(self, region: Region, aliasing: Aliasing, temporary: Callable[[DType, Shape], Buffer]) -> None:
        self.aliasing, self.new_temporary = aliasing, temporary
        self.steps: list[Fused | Node] = []  # latest first, until the walk ends
        self.temporaries: dict[Node, Buffer] = {}
        self.wanted: defaultdict[Node, Demands] = defaultdict(dict)
        self.cuts = cuts_around_products(region)
        self.last_write: dict[Buffer, int] = {}  # the earliest step, among those so far, that writes each buffer
        self.places: dict[Fused, int] = {}
        self.reductions_of = _reductions_behind(region)
        self.exported: set[Node] = set()  # used outside the kernels made here, so left in temporaries
        self.export(region.yields)
        for node in reversed(region.body):
            for inner in node.regions:
                self.export(inner.outer_values())
            if node.op.effect is ops.Effect.NESTED or node.op is ops.BIND:
                self.export(node.args)
                self.add_step(node, written_by([node]))
            elif node.op is ops.STORE or node.op is ops.ATOMIC:
                self.write(node)
            else:
                self.compute(node)
        self.steps.reverse()

    def export(self, values: Sequence[Node]) -> None:
        self.exported.update(value for value in values if value.op not in _LEAVES)

    def add_step(self, step: Fused | Node, written: Sequence[Buffer] = ()) -> None:
        self.steps.append(step)
        self.last_write.update(dict.fromkeys(written, len(self.steps) - 1))

    def want(self, kernel: Fused, node: Node, index: Sequence[Index], when: Index = 1) -> Term:
        index = tuple(0 if size == 1 else at for at, size in zip(index, node.shape, strict=True))
        key = kernel, index, when
        if key not in self.wanted[node]:
            self.wanted[node][key] = Term(node, index, when)
        return self.wanted[node][key]

    # Statements

    def write(self, node: Node) -> None:
        is_wanted = bool(self.wanted.get(node)) or node in self.exported  # by later kernels, so it cannot join them
        buffer = None if is_wanted else node.attrs["buffer"]
        for kernel, index, when in self.hosts_of(node) or [(*self.kernel_for(node, node.args, buffer), 1)]:
            if is_wanted:
                self.store_in_temporary(kernel, node, index)
            term = self.want(kernel, node, index, when)
            self.expand(kernel, term)
            self.add_statement(kernel, term)
        del self.wanted[node]

    def hosts_of(self, check: Node) -> list[Place]:
        """Places in a kernel that computes what a check tests, at every element, and so can report for it."""
        tested = list(check.args[-1:]) if check.attrs["buffer"].role is Role.STATUS else []
        for value in tested:
            for kernel, index, when in self.wanted.get(value, ()):
                shape, places = value.shape, [(kernel, index, when)]
                unrolled = [axis for axis, size in enumerate(shape) if size != 1 and not isinstance(index[axis], Expr)]
                if len(unrolled) == 1:
                    places, shape = self.along(value, kernel, index, unrolled[0]), _without(shape, unrolled[0], 1)
                    index, when = _without(index, unrolled[0], 0), 1
                if places and self.covers(kernel, shape, index, when) and self.has_elements(kernel.extents):
                    return places
            tested += value.args if value.op.arity and len(tested) < _MOST_TESTED else ()
        return []

    def along(self, value: Node, kernel: Fused, index: tuple[Index, ...], axis: int) -> list[Place]:
        """The places that differ from an index in a constant along an axis, if they are wanted up to its end."""
        places, size = [], value.shape[axis]
        for n in itertools.count():
            keys = ((kernel, _without(index, axis, n), when) for when in (1, expr.less(n, size)))
            if (place := next((key for key in keys if key in self.wanted[value]), None)) is None:
                break
            places.append(place)
        is_all = self.aliasing.facts.holds(expr.at_most(size, len(places)), f"{spoken(size)} is at most {len(places)}")
        return places if is_all else []

    def covers(self, kernel: Fused, shape: Shape, index: Sequence[Index], when: Index) -> bool:
        """Whether an index runs over each element of a shape once."""
        axes = [axis for at in index for axis in kernel.axes_in([at])]
        if kernel.product or when != 1 or not len(axes) == len(set(axes)) == len(_long(shape)):
            return False
        same = (expr.equal(kernel.extents[axis], size) for axis, size in zip(axes, _long(shape), strict=True))
        reason = "two sizes are equal"
        return index == _index_over(shape, axes) and self.aliasing.facts.holds(expr.all_of(same), reason)

    def add_statement(self, kernel: Fused, term: Term) -> None:
        kernel.statements.append(term)
        self.last_write[term.attrs["buffer"]] = self.places[kernel]

    def kernel_for(self, node: Node, values: Sequence[Node], buffer: Buffer | None) -> tuple[Fused, tuple[Index, ...]]:
        """The next kernel if a statement of the node's shape can join it, else a new one; and the statement's index."""
        shape = values[0].shape
        reductions = frozenset[Rows]().union(*(self.reductions_of.get(value, ()) for value in values))
        kernel = self.steps[-1] if self.steps else None
        axes = None
        if isinstance(kernel, Fused) and buffer is not None and self.is_independent(kernel, buffer):
            shares_reduction = bool(reductions & kernel.reductions)
            if shares_reduction or not (reductions and kernel.reductions):
                axes = self.join(kernel, _long(shape), buffer, shares_reduction)
        if axes is None:
            kernel = Fused()
            axes = kernel.stored = [kernel.new_axis(size) for size in _long(shape)]
            self.add_step(kernel)
            self.places[kernel] = len(self.steps) - 1
        assert isinstance(kernel, Fused)
        kernel.reductions |= reductions
        return kernel, _index_over(shape, axes)

    def is_independent(self, kernel: Fused, buffer: Buffer) -> bool:
        written = [term.attrs["buffer"] for term in kernel.statements]
        return buffer.role is Role.STATUS or not self.aliasing.may_overlap_any(buffer, [*written, *kernel.reads])

    def join(self, kernel: Fused, sizes: list[Index], buffer: Buffer, shares_reduction: bool) -> list[int] | None:
        """The kernel's axes that a statement of these sizes would run over."""
        extents = [kernel.extents[axis] for axis in kernel.stored]
        if sizes == extents:
            return kernel.stored
        places = _places_within(sizes, extents)
        if places is not None and buffer.role is Role.STATUS and self.has_elements(extents):
            return [kernel.stored[place] for place in places]  # reporting a failure twice does no harm
        if not shares_reduction or kernel.product:
            return None
        if places is not None:  # a result for each row
            rows = [kernel.stored[place] for place in places]
            if kernel.rows is None and self.has_elements(extents):
                kernel.rows, kernel.inner = rows, [axis for axis in kernel.stored if axis not in rows]
            return rows if kernel.rows == rows else None
        places = _places_within(extents, sizes)
        if places is None or kernel.rows is not None or not self.has_elements(sizes):
            return None
        kernel.rows = kernel.stored
        known = dict(zip(places, kernel.rows, strict=True))
        kernel.stored = [known[place] if place in known else kernel.new_axis(s) for place, s in enumerate(sizes)]
        kernel.inner = [axis for axis in kernel.stored if axis not in kernel.rows]
        return kernel.stored

    def has_elements(self, sizes: Sequence[Index]) -> bool:
        return self.aliasing.facts.holds(expr.less(0, expr.product(sizes)), "the arrays are not empty")

    def store_in_temporary(self, kernel: Fused, value: Node, index: tuple[Index, ...]) -> None:
        """Have one kernel store the value, and those that wanted it load it."""
        buffer = self.temporaries[value] = self.new_temporary(value.dtype, value.shape)
        for (reader, _, _), term in list(self.wanted[value].items()):
            if reader is kernel:
                continue
            del self.wanted[value][reader, term.index, term.when]
            term.op, term.attrs = ops.LOAD, {"buffer": buffer, "offset": term.locate(buffer.whole), "when": term.when}
            reader.terms.append(term)
            reader.reads.add(buffer)
        store = Term(value, index, op=ops.STORE, operands=[self.want(kernel, value, index)])
        store.attrs = {"buffer": buffer, "offset": store.locate(buffer.whole), "when": 1}
        kernel.terms.insert(0, store)
        self.add_statement(kernel, store)

    # Values

    def compute(self, node: Node) -> None:
        values = [v for v in node.results or (node,) if self.wanted.get(v) or v in self.exported]
        demands = {key: term for value in values for key, term in self.wanted[value].items()}
        forced = any(value in self.cuts or value in self.exported for value in values)
        if values and (forced or not self.can_inline(node, demands)):
            kernel, index = (
                self.first_user(node, demands) or self.sibling(node, demands) or self.kernel_for(node, values, None)
            )
            for value in values:
                self.store_in_temporary(kernel, value, index)
            demands = self.wanted[values[0]]
            assert self.can_inline(node, demands)
        if node.results and values:
            self.expand_combining(node, next(iter(demands))[0], [self.wanted.pop(value) for value in values])
        elif values:
            for (kernel, _, _), term in self.wanted.pop(node).items():
                self.expand(kernel, term)

    def first_user(self, node: Node, demands: Demands) -> tuple[Fused, tuple[Index, ...]] | None:
        """The earliest kernel that wants a reduction, if it can compute that for the later ones too."""
        if node.op is not ops.REDUCE or not demands or not self.exported.isdisjoint(node.results):
            return None
        first = max((kernel for kernel, _, _ in demands), key=self.places.__getitem__)
        (_, index, when), *others = (key for key in demands if key[0] is first)
        if (
            others
            or not self.cuts.isdisjoint(node.results)
            or not self.covers(first, node.results[0].shape, index, when)
        ):
            return None
        return (first, index) if self.has_elements(first.extents) and self.claim_rows(first, node, index) else None

    def sibling(self, node: Node, demands: Demands) -> tuple[Fused, tuple[Index, ...]] | None:
        """The next kernel, if it only reduces rows like these, so that one pass can serve both."""
        kernel = self.steps[-1] if self.steps else None
        if node.op is not ops.REDUCE or not isinstance(kernel, Fused) or any(key[0] is kernel for key in demands):
            return None
        shape, rows = node.results[0].shape, (node.args[0].shape, node.attrs["axes"])
        if kernel.reductions != {rows} or [kernel.extents[axis] for axis in kernel.stored] != _long(shape):
            return None
        index = _index_over(shape, kernel.stored)
        return (kernel, index) if kernel.rows == kernel.stored and self.claim_rows(kernel, node, index) else None

    def is_worth_repeating(self, node: Node, demands: Demands) -> bool:
        """Whether to compute an elementwise value wherever it is wanted, rather than once, into memory."""
        if len(demands) <= _MOST_REPEATS or _is_only_a_load(node):
            return True
        counts = (expr.product(k.extents[axis] for axis in k.axes_in(index)) for k, index, _ in demands)
        is_little = expr.at_most(expr.total(counts), _MOST_REPEATS * expr.product(node.shape))
        return len(demands) <= _MOST_COPIES and self.aliasing.facts.prefers(is_little, "a value is seldom repeated")

    def can_inline(self, node: Node, demands: Demands) -> bool:
        if node.op is ops.LOAD:
            return all(self.can_load_late(kernel, term) for (kernel, _, _), term in demands.items())
        if node.op is ops.VIEW:
            return not any(is_deep(x) for _, index, when in demands for x in (*index, when))
        if is_inline(node) or node.op in _LEAVES:
            return not node.op.arity or self.is_worth_repeating(node, demands)
        (kernel, index, when), *others = demands
        if others or when != 1:
            return False
        return self.claim_product(kernel, index) if node.op is ops.DOT else self.claim_rows(kernel, node, index)

    def can_load_late(self, kernel: Fused, term: Term) -> bool:
        """Whether memory will still hold this value when the kernel gets to read it."""
        buffer, offset = term.node.attrs["buffer"], term.locate(term.node.attrs["offset"])
        place = self.places[kernel]
        if self.aliasing.may_overlap_any(buffer, [b for b, step in self.last_write.items() if step > place]):
            return False
        return all(
            not self.aliasing.may_overlap(buffer, write.attrs["buffer"])
            or (
                write.op is ops.STORE
                and len(write.operands) == 1
                and not term.node.args
                and kernel.axes_in([offset]) == sorted(kernel.stored)
                and self.aliasing.same_elements(buffer, offset, write.attrs["buffer"], write.attrs["offset"])
            )
            for write in kernel.statements
        )

    def claim_product(self, kernel: Fused, index: tuple[Index, ...]) -> bool:
        batch, m, n = kernel.axes_in(index[:-2]), kernel.axes_in(index[-2:-1]), kernel.axes_in(index[-1:])
        if kernel.rows is not None or max(len(m), len(n)) > 1 or sorted(batch + m + n) != sorted(kernel.stored):
            return False
        axes = (m[0] if m else None, n[0] if n else None)
        kernel.product = kernel.product or axes
        return kernel.product == axes

    def claim_rows(self, kernel: Fused, node: Node, index: tuple[Index, ...]) -> bool:
        """Fit a reduction or a scan into a kernel in which each workgroup has whole rows."""
        shape = node.args[0].shape
        along = node.attrs["axes"] if node.op is ops.REDUCE else (node.attrs["axis"],)
        sizes = _long(tuple(shape[axis] for axis in sorted(along)))
        rows = kernel.axes_in(index if node.op is ops.REDUCE else [*index[: along[0]], *index[along[0] + 1 :]])
        rows = [axis for axis in kernel.stored if axis in rows]
        inner = kernel.inner if kernel.rows is not None else [axis for axis in kernel.stored if axis not in rows]
        if kernel.product or not set(kernel.axes_in(index)) <= {*rows, *inner} or kernel.rows not in (None, rows):
            return False
        if node.op is ops.SCAN and [index[along[0]]] != (list[Index](map(expr.position, inner)) or [0]):
            return False
        if node.op is ops.REDUCE and (kernel.axes_in(index) != sorted(rows) or _repeats(index)):
            return False
        if kernel.rows is None and not inner:
            inner = [kernel.new_axis(size) for size in sizes]
        if len(inner) != len(sizes):
            return False
        same = expr.all_of(expr.equal(kernel.extents[axis], size) for axis, size in zip(inner, sizes, strict=True))
        if not self.aliasing.facts.holds(same, "the rows that are reduced are as long as those that are stored"):
            return False
        kernel.rows, kernel.inner = rows, inner
        return True

    def expand(self, kernel: Fused, term: Term) -> None:
        """Ask for the operands of a term that its kernel computes."""
        node, when = term.node, term.when
        term.op, term.attrs = node.op, {name: term.locate(value) for name, value in node.attrs.items()}
        indices = [term.index] * len(node.args)
        if "when" in node.attrs:
            term.attrs["when"] = expr.all_of([when, term.attrs["when"]])
        if node.op is ops.VIEW:
            indices, when = [tuple(map(term.locate, node.attrs["index"]))], term.attrs["when"]
            term.attrs = {}
        elif node.op is ops.DOT:
            *batch, m, n = term.index
            depth = term.attrs["axis"] = kernel.new_axis(node.args[0].shape[-1])
            indices[:2] = (*batch, m, expr.position(depth)), (*batch, expr.position(depth), n)
        elif node.op is ops.LOAD:
            kernel.reads.add(node.attrs["buffer"])
        term.operands = [self.want(kernel, arg, index, when) for arg, index in zip(node.args, indices, strict=True)]
        kernel.terms.append(term)

    def expand_combining(self, node: Node, kernel: Fused, demands: list[dict[Any, Term]]) -> None:
        """One term for a REDUCE or SCAN, and a PARAMETER term that picks out each result that is wanted."""
        results = [term for terms in demands for term in terms.values()]
        index = list(results[0].index)
        if node.op is ops.REDUCE:
            axes = sorted(node.attrs["axes"])
            inner = _index_over(tuple(node.args[0].shape[axis] for axis in axes), kernel.inner)
            for axis, at in zip(axes, inner, strict=True):
                index.insert(axis, at)
        whole = Term(node, tuple(index), op=node.op, operands=[self.want(kernel, arg, index) for arg in node.args])
        for term in results:
            term.attrs, term.operands = {"place": node.results.index(term.node)}, [whole]
        kernel.terms += [*results, whole]


def _is_only_a_load(node: Node) -> bool:
    """Whether a value costs no more than loading it would, as when an array is only padded or converted."""
    while node.op in (ops.VIEW, ops.CAST, ops.WHERE):
        sources = [arg for arg in node.args if arg.op not in _LEAVES]
        if len(sources) != 1:
            return not sources
        (node,) = sources
    return node.op is ops.LOAD and not node.args


def _reductions_behind(region: Region) -> dict[Node, frozenset[Rows]]:
    """For each value, the nearest reductions that it depends on."""
    behind: dict[Node, frozenset[Rows]] = {}
    for node in region.body:
        inherited = frozenset[Rows]().union(*(behind.get(arg, ()) for arg in node.args))
        if node.op is ops.REDUCE or node.op is ops.SCAN:
            rows = node.args[0].shape, node.attrs["axes"] if node.op is ops.REDUCE else (node.attrs["axis"],)
            behind.update(dict.fromkeys(node.results, frozenset({rows})))
        elif inherited and is_inline(node):
            behind[node] = inherited
    return behind
