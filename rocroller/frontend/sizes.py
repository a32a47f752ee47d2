"""Reasoning about sizes and indices that are known only at run time, with guards where the answer depends on them."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from rocroller.frontend.state import Trace, current, refusal
from rocroller.frontend.tensor import spell_dims
from rocroller.ir import expr
from rocroller.ir.errors import describe
from rocroller.ir.expr import Call, Expr, Index, Var
from rocroller.ir.nodes import Shape

_LONGEST_TILE_AXIS = 1 << 24  # a size whose bound is larger has only its dtype's bound
_LONGEST_SLICE = 1 << 14  # beyond this, a slice's bound is more likely its array's size than its own
_PINNED_TILE = 64


def decide(condition: Index, reason: str) -> bool:
    """The truth of a condition on host values, with a guard."""
    if not isinstance(condition, Expr):
        return bool(condition)
    trace = current()
    if not trace.facts.is_host(condition):
        raise refusal(
            "This needs sizes that the host knows, and here one is a device value.", "keep a fixed shape, and mask"
        )
    return trace.facts.decide(condition, reason, trace.line)


def is_host(x: Index) -> bool:
    return not isinstance(x, Expr) or current().facts.is_host(x)


def specialised(size: Index, what: str = "a size") -> int:
    """A value that the code is built around."""
    if not isinstance(size, Expr):
        return size
    if not is_host(size):
        raise refusal(f"{what.capitalize()} must be known before the kernel runs, but this is a device value.")
    trace = current()
    example = trace.facts.example(size)
    decide(expr.equal(size, int(example)), f"{what} is {example}")
    if type(size) is Var and type(example) is int:
        trace.pinned[size] = example
    return int(example)


def tile_axis(size: Index) -> Index:
    """A size as a tile can have it: fixed, or with a fixed bound."""
    if is_host(size):
        return specialised(size, "a tile's size")
    trace = current()
    if size not in trace.spans:
        chosen = expr.substitute(size, dict.fromkeys(trace.tile_sizes, 1))
        if expr.highest(chosen) > _LONGEST_TILE_AXIS:
            if expr.highest(tight := _from_whole_tiles(size)) <= _LONGEST_TILE_AXIS:
                return tight
            if (bound := greatest(size)) is not None and trace.facts.example(bound) <= _LONGEST_SLICE:
                return expr.minimum(size, specialised(bound, "the bound of a tile's size"))
            raise refusal(
                "A tile's size must have a bound that is known before the kernel runs.",
                "loop over spans with `rr.tiles(stop, size, start)`, or make one with `rr.span(start, size, stop)`",
            )
    return size


def _span_behind(*sizes: Index) -> Any:
    """The loop's span, of a fixed size, whose start is all that these need of the device; or None."""
    trace = current()
    starts = [v for v in expr.free_variables(sizes) if not trace.facts.is_host(v)]
    spans = (span for span in trace.spans.values() if [span.first] == starts and isinstance(span.tile, int))
    return next((span for span in spans if span.extent is not None and is_host(span.extent)), None)


def _from_whole_tiles(size: Index) -> Index:
    """The same size, simplified by knowing that a span starts at a multiple of its tile."""
    if (span := _span_behind(size)) is None:
        return size
    number, count = Var("number", 0), Var("count", 0, span.tile)
    simpler = expr.substitute(expr.replaced(size, span.count, count), {span.first: number * span.tile})
    tight: Index = expr.substitute(simpler, {number: span.first // span.tile, count: span.count})
    return tight


def pinned(size: Index, multiple: int = 1) -> Index:
    """The size, with a choice made for each tile size in it that was left to the compiler."""
    trace = current()
    for variable in expr.free_variables([size]) & trace.tile_sizes:
        trace.pin(variable, multiple * max(_PINNED_TILE // multiple, 1))
    result: Index = expr.substitute(size, trace.pinned)
    return result


def even_size(size: Index) -> Index:
    """The whole tile's size in place of a span's, if the span has no short edge in this call."""
    span = current().spans.get(size)
    if span is None or not isinstance(span.tile, int) or span.extent is None or not is_host(span.extent):
        return size
    return span.tile if decide(expr.zero(span.extent % span.tile), "tiles divide an axis evenly") else size


# Bounds


def _newest_atom(x: Expr, trace: Trace) -> Expr:
    """The atom to eliminate first: no other's bounds mention it."""

    def age(atom: Expr) -> tuple[float, bool]:
        places = [
            trace.limits[v][0] if v in trace.limits else float("inf") if v in expr.positions(64) else 0
            for v in atom.free
        ]
        return max(places), type(atom) is Call

    atoms = (atom for monomial in expr.terms_of(x) for atom in monomial if not trace.facts.is_host(atom))
    return max(atoms, key=age)


def _bounds_of(atom: Expr, upper: bool, dims: Shape, trace: Trace) -> tuple[Sequence[Index], bool]:
    """Bounds of one atom, and whether each is one (else only the loosest of them is)."""
    if type(atom) is Var:
        if not upper:
            return [int(atom.lo)] if atom.lo >= 0 else [], True
        if atom in trace.limits:
            return [trace.limits[atom][1]], True
        return [size - 1 for at, size in zip(expr.positions(len(dims)), dims, strict=True) if at == atom], True
    assert isinstance(atom, Call)
    if atom.function in ("min", "max"):
        return atom.args, upper == (atom.function == "min")
    if atom.function in ("floordiv", "mod") and is_host(divisor := atom.args[1]) and surely(divisor - 1):
        if atom.function == "mod":
            return [divisor - 1 if upper else 0], True
        inner = least(-atom.args[0] if upper else atom.args[0], dims)
        return [] if inner is None else [(-inner if upper else inner) // divisor], True
    bound = atom.hi if upper else atom.lo
    return [int(bound)] if abs(bound) < _LONGEST_TILE_AXIS else [], True


def least(x: Index, dims: Shape = ()) -> Index | None:
    """A host value that `x` is never below, at any trip of the open loops and any position in `dims`."""
    trace = current()
    if not isinstance(x, Expr) or trace.facts.is_host(x):
        return x
    atom = _newest_atom(x, trace)
    having, rest = expr.partition(x, lambda monomial: atom in monomial)
    terms = expr.terms_of(having)
    if any(monomial.count(atom) > 1 for monomial in terms):
        return None
    factor = expr.from_terms({tuple(a for a in monomial if a != atom): c for monomial, c in terms.items()})
    upper = not surely(factor, dims)
    if upper and not surely(-factor, dims):
        return None
    bounds, each_holds = _bounds_of(atom, upper, dims, trace)
    results = [result for bound in bounds if (result := least(rest + factor * bound, dims)) is not None]
    if not results or (len(results) < len(bounds) and not each_holds):
        return None
    return results[0] if len(results) == 1 else (expr.maximum if each_holds else expr.minimum)(*results)


def greatest(size: Index) -> Index | None:
    """A host value that a size is never above."""
    bound = least(-size)
    return None if bound is None else expr.maximum(-bound, 0)


def surely(margin: Index, dims: Shape = ()) -> bool:
    """Whether `margin` is never negative. A yes may rest on a guard."""
    if expr.lowest(margin) >= 0:
        return True
    trace = current()
    question = margin, dims, *trace.limits.items(), *[(v, v.lo) for v in trace.sources]  # each run of a body asks again
    if question not in trace.answers:
        bound = least(margin, dims)
        trace.answers[question] = bound is not None and trace.facts.holds(
            expr.at_most(0, bound), "an index is in range"
        )
    return trace.answers[question]


# Shapes


def same_size(a: Index, b: Index) -> bool:
    if a == b:
        return True
    if is_host(a) and is_host(b):
        return decide(expr.equal(a, b), "two sizes are equal")
    if not isinstance(a, Expr) or not isinstance(b, Expr):
        return even_size(a) == even_size(b) or _agree_on_every_tile(a, b)
    # Slices cut short by the ends of two arrays match if the arrays do.
    facts = current().facts
    ours, theirs = ([v for v in x.free - y.free if facts.is_host(v)] for x, y in ((a, b), (b, a)))
    if len(ours) != 1 or len(theirs) != 1 or expr.substitute(a, {ours[0]: theirs[0]}) != b:
        return _agree_on_every_tile(a, b)
    return same_size(ours[0], theirs[0])


def _agree_on_every_tile(a: Index, b: Index) -> bool:
    """For sizes made of one span's fields, such as `n.size // 32` and that of `n.start // 32 : n.stop // 32`."""
    if (span := _span_behind(a, b)) is None:
        return False
    trace, start, whole = current(), span.first, span.extent // span.tile
    last = expr.substitute(a - b, {start: whole * span.tile})
    if not decide(expr.any_of([expr.zero(span.extent % span.tile), expr.zero(last)]), "two sizes match at an edge"):
        return False
    number = Var("number", 0)
    difference = expr.substitute(expr.replaced(a - b, span.count, span.tile), {start: number * span.tile})
    trace.limits[number] = trace.variable_count + 1, whole - 1
    agree = decide(expr.zero(whole), "there is no whole tile") or (surely(difference) and surely(-difference))
    del trace.limits[number]
    return agree


def is_one(size: Index) -> bool:
    return is_host(size) and same_size(size, 1)


def mismatch(problem: str, *shapes: Shape) -> ValueError:
    """`problem` has a pair of braces for each shape."""
    scope = current().scope
    return ValueError(describe(problem.format(*[spell_dims(shape, scope) for shape in shapes])))


def _stretching(own: Shape, dims: Shape) -> tuple[Index, ...] | None:
    extra = len(dims) - len(own)
    coordinates: list[Index] = []
    for axis, size in enumerate(own, extra):
        if axis >= 0 and size != 1 and same_size(size, dims[axis]):
            coordinates.append(expr.position(axis))
        elif is_one(size):
            coordinates.append(0)
        else:
            return None
    return tuple(coordinates)


def stretching(own: Shape, dims: Shape) -> tuple[Index, ...]:
    """The coordinates that broadcast one shape to another. As in an assignment, extra leading ones are dropped."""
    coordinates = _stretching(own, dims)
    if coordinates is None:
        raise mismatch("Could not broadcast shape {} to {}.", own, dims)
    return coordinates


def broadcast_dims(shapes: Iterable[Shape]) -> Shape:
    distinct = list(dict.fromkeys(shape for shape in shapes if shape))
    if len(distinct) <= 1:
        return distinct[0] if distinct else ()
    facts = current().facts

    def precedence(size: Index) -> tuple[bool, bool, bool]:
        return not facts.is_host(size) or facts.example(size) != 1, size != 1, isinstance(size, int)

    rank = max(map(len, distinct))
    dims = tuple(max((s[axis] for s in distinct if len(s) >= -axis), key=precedence) for axis in range(-rank, 0))
    if any(_stretching(shape, dims) is None for shape in distinct):
        raise mismatch("Operands could not be broadcast together with shapes" + " {}" * len(distinct) + ".", *distinct)
    return dims


def axis_of(axis: Any, rank: int) -> int:
    number = operator.index(axis)
    if not -rank <= number < rank:
        from numpy.exceptions import AxisError

        raise AxisError(describe(f"Axis {number} is out of bounds for a tensor of dimension {rank}."))
    return number % rank


def axes_of(axis: Any, rank: int) -> tuple[int, ...]:
    """Several axes, one, or with None all."""
    if axis is None:
        return tuple(range(rank))
    axes = tuple(axis_of(each, rank) for each in (axis if isinstance(axis, (tuple, list)) else (axis,)))
    if len(set(axes)) < len(axes):
        raise ValueError(describe(f"An axis is repeated in {axis}."))
    return axes


def replaced(items: Sequence[Any], axis: int, *new: Any) -> tuple[Any, ...]:
    """A shape or coordinates with one axis replaced by any number of others."""
    return (*items[:axis], *new, *items[axis + 1 :])
