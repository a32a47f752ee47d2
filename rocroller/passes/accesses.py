"""What is known of a kernel's indices: their alignment, their magnitude, and so how wide an access can be."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, cached_property
from math import gcd, inf

from rocroller.ir import expr, ops
from rocroller.ir.expr import Call, Expr, Index, Var
from rocroller.ir.facts import Facts, spoken
from rocroller.ir.nodes import Buffer, Node, Shape, contiguous_strides
from rocroller.passes.aliasing import Aliasing, written_by

VECTOR_BYTES = 16
SECTOR_BYTES = 32  # a wave that touches fewer adjacent bytes wastes memory transactions
LINE_BYTES = 128  # of a cache
_SMALL = 2**30  # two such numbers add up within int32
_SMALL_BUFFER_BYTES = 2**31 - 2**16  # leaves room for immediates below the offset that masks a lane


def contiguous_axis(offset: Index, sizes: tuple[Index, ...]) -> int | None:
    """The axis, longer than one element, along which an access is adjacent in memory."""
    for axis in reversed(range(len(sizes))):
        if expr.highest(sizes[axis]) > 1 and _step(offset, expr.position(axis)) in (1, -1):
            return axis
    return None


def _step(x: Index, along: Var, starts_run: Callable[[Index], bool] = lambda x: True) -> Index | None:
    """What `x` gains from one element to the next within a run, if its divisions change only between runs.

    `starts_run` says whether a value is a multiple of the run's length at each run's first element."""

    @cache  # parts are shared, as in a chain of rolls
    def step_of(x: Index) -> Index | None:
        if not isinstance(x, Expr) or along not in x.free:
            return 0
        if (slope := expr.slope(x, along)) is not None:
            return slope
        if type(x) is Call:
            steps = [step_of(arg) for arg in x.args]
            if all(step == 0 for step in steps):
                return 0
            if x.function in ("floordiv", "mod") and steps == [1, 0] and all(map(starts_run, x.args)):
                return int(x.function == "mod")
            if x.function == "negative" and steps[0] in (1, -1):
                return 0 if starts_run(x.args[0] if steps[0] == 1 else x.args[0] + 1) else None
            return None
        total: Index = 0
        for atoms, coefficient in expr.terms_of(x).items():
            moving = [(atom, step) for atom in atoms if (step := step_of(atom)) != 0]
            if moving:
                (atom, step), *others = moving
                if others or step is None:
                    return None
                total += expr.product(other for other in atoms if other is not atom) * step * coefficient
        return total

    return step_of(x)


def span_of(access: Node) -> tuple[Index, Index]:
    """The offset of an access's first element, and each element's distance from it if the rows follow one another."""
    offset, positions = access.attrs["offset"], expr.positions(len(access.shape))
    along = contiguous_axis(offset, access.shape) or 0
    steps = [1 if axis == along else 0 if size == 1 else access.shape[along] for axis, size in enumerate(access.sizes)]
    distance = expr.total(at * step for at, step in zip(positions, steps, strict=True))
    return expr.substitute(offset, dict.fromkeys(positions, 0)), distance


class Indices:
    """Answers for the expressions within a grid, or a host loop around grids; or with None, outside all."""

    def __init__(self, grid: Node | None, facts: Facts) -> None:
        self.facts, self.nodes = facts, [grid, *grid.regions[0].walk()] if grid else []
        self.ranges: dict[Expr, tuple[Index, Index]] = {}  # of each loop's variable: its stop and its step
        self.bound: dict[Expr, Node] = {}
        for node in self.nodes:
            if node.op is ops.GRID:
                bounds = zip(node.attrs["stops"], node.attrs["steps"], strict=True)
                self.ranges.update(zip(node.attrs["variables"], bounds, strict=True))
            elif node.op is ops.LOOP or (node.op is ops.BIND and "stop" in node.attrs):
                self.ranges[node.attrs["variable"]] = node.attrs["stop"], node.attrs["step"]
            elif node.op is ops.BIND:
                self.bound[node.attrs["variable"]] = node.args[0]
        self._magnitudes: dict[Expr, Index | None] = {}
        self._small: dict[Index | Buffer, bool] = {}

    # Alignment

    def is_multiple(self, x: Index, factor: int, may_guard: bool = True) -> bool:
        terms = expr.terms_of(x).items()
        return all(self._term_is_multiple(atoms, factor // gcd(factor, c), may_guard) for atoms, c in terms)

    def _term_is_multiple(self, atoms: tuple[Expr, ...], factor: int, may_guard: bool) -> bool:
        host = [atom for atom in atoms if self.facts.is_host(atom)]
        if factor == 1 or any(self._atom_is_multiple(x, factor, may_guard) for x in atoms if x not in host):
            return True
        product = expr.product(host)
        if not may_guard:
            return self.facts.assumes(expr.zero(product % factor))
        return self.facts.holds(expr.zero(product % factor), f"{spoken(product)} is a multiple of {factor}")

    def _atom_is_multiple(self, atom: Expr, factor: int, may_guard: bool) -> bool:
        if atom in self.ranges:
            return self.is_multiple(self.ranges[atom][1], factor, may_guard)
        if atom in self.bound:
            return self._value_is_multiple(self.bound[atom], factor, may_guard)
        if type(atom) is Call and atom.function in ("min", "max", "select", "mod"):
            return all(self.is_multiple(arg, factor, may_guard) for arg in atom.args[-2:])
        if type(atom) is Call and atom.function == "floordiv" and type(atom.args[1]) is int and atom.args[1] > 0:
            return self.is_multiple(atom.args[0], factor * atom.args[1], may_guard)
        return False

    def _value_is_multiple(self, node: Node, factor: int, may_guard: bool = True, depth: int = 8) -> bool:
        if node.op is ops.CONSTANT or node.op is ops.NUMBER:
            return self.is_multiple(node.attrs["value"], factor, may_guard)
        combine = {ops.MULTIPLY: any, ops.ADD: all, ops.SUBTRACT: all, ops.VIEW: all}.get(node.op)
        operands = (self._value_is_multiple(x, factor, may_guard, depth - 1) for x in node.args)
        return bool(depth and combine and combine(operands))

    def step_within(self, x: Index, axis: int, width: int) -> Index | None:
        """What `x` gains at each element, within each `width` of them along an axis."""
        return _step(x, expr.position(axis), lambda y: self.starts_vector(y, axis, width))

    def starts_vector(self, x: Index, axis: int, width: int) -> bool:
        """Whether `x` is a multiple of `width` wherever the position along an axis is."""
        along = expr.position(axis)
        return self.is_multiple(expr.substitute(x, {along: along * width}), width)

    def is_aligned(self, buffer: Buffer, width: int) -> bool:
        size = width * buffer.dtype.itemsize
        return self.facts.holds(expr.zero(address_of(buffer) % size), f"{buffer.label} is aligned to {size} bytes")

    def can_vectorise(self, access: Node, axis: int, width: int) -> bool:
        """Whether each `width` elements along an axis are adjacent, aligned, and masked all alike."""
        offset, buffer = access.attrs["offset"], access.attrs["buffer"]
        if access.op is ops.ATOMIC or self.step_within(offset, axis, width) != 1:
            return False
        dynamic = access.args[access.value_count :]
        if dynamic and not (
            all(_is_constant_along(x, axis) for x in dynamic) and self._value_is_multiple(dynamic[0], width)
        ):
            return False
        is_masked_alike = "has_ragged_ends" in access.attrs or (
            self.step_within(access.attrs["when"], axis, width) == 0
            and ((buffer.ends_in_zeros and access.op is ops.LOAD) or self.is_multiple(access.shape[axis], width))
        )
        return is_masked_alike and self.starts_vector(offset, axis, width) and self.is_aligned(buffer, width)

    def widest(self, access: Node, axis: int, run: int = VECTOR_BYTES) -> int:
        """Elements per instruction, where a lane holds `run` adjacent ones.

        It is the most or else one, with nothing between, so that sizes fall into few classes."""
        width = gcd(run, VECTOR_BYTES // access.attrs["buffer"].dtype.itemsize)
        return width if width > 1 and self.can_vectorise(access, axis, width) else 1

    def has_neighbour(self, load: Node, width: int) -> bool:
        """Whether another load finds each of its elements within a vector's length of this one's."""
        buffer, offset = load.attrs["buffer"], load.attrs["offset"]
        others = [x for x in self._loads if x.attrs["buffer"] is buffer and x.shape == load.shape and x is not load]
        return any(type(gap := x.attrs["offset"] - offset) is int and 0 < abs(gap) < width for x in others)

    def slides(self, load: Node, axis: int) -> bool:
        """Whether another load finds the same elements one step along an axis, as in a stencil."""
        buffer, offset = load.attrs["buffer"], load.attrs["offset"]
        step = expr.slope(offset, expr.position(axis)) if load.op is ops.LOAD and load.sizes[axis] > 1 else None
        if step is None or step == 0:
            return False
        return not self._places.isdisjoint((buffer, load.shape, offset + n * step) for n in (-1, 1))

    @cached_property
    def _places(self) -> set[tuple[Buffer, Shape, Index]]:
        return {(x.attrs["buffer"], x.shape, x.attrs["offset"]) for x in self._loads}

    @cached_property
    def _loads(self) -> list[Node]:
        return [node for node in self.nodes if node.op is ops.LOAD and not node.args]

    def may_read_all(self, buffer: Buffer, width: int) -> bool:
        """Whether a buffer is whole aligned vectors with no gaps, none of which the kernel writes."""
        gaps = [a - b for a, b in zip(buffer.strides, contiguous_strides(buffer.shape), strict=True)]
        is_dense = expr.all_of(map(expr.zero, [*gaps, expr.product(buffer.shape) % width]))
        return (
            self.facts.holds(is_dense, f"{buffer.label} is contiguous, in whole vectors")
            and self.is_aligned(buffer, width)
            and self.is_only_read(buffer)
        )

    def is_only_read(self, buffer: Buffer) -> bool:
        return not Aliasing(self.facts).may_overlap_any(buffer, self._written)

    @cached_property
    def _written(self) -> list[Buffer]:
        return written_by(self.nodes[:1])

    def is_ragged_span(self, access: Node) -> bool:
        """Whether an access is to one stretch of an aligned buffer, which it cannot move as vectors."""
        offset, buffer, positions = access.attrs["offset"], access.attrs["buffer"], expr.positions(len(access.shape))
        along = contiguous_axis(offset, access.shape)
        rows = [axis for axis, size in enumerate(access.sizes) if size > 1 and axis != along]
        if along is None or len(rows) > 1 or access.op is ops.ATOMIC or len(access.args) > access.value_count:
            return False
        if expr.slope(offset, positions[along]) != 1 or self.widest(access, along) > 1:
            return False
        strides = [expr.slope(offset, positions[axis]) for axis in rows]
        gaps = [1 if stride is None else stride - access.shape[along] for stride in strides]
        conditions = [*map(expr.zero, gaps), expr.zero(address_of(buffer) % VECTOR_BYTES)]
        return (
            expr.free_variables([access.attrs["when"]]).isdisjoint(positions)
            and all(map(self.facts.is_host, gaps))
            and self.facts.holds(expr.all_of(conditions), f"{buffer.label} is aligned, and its rows follow one another")
        )

    # Magnitude

    def fits_int32(self, x: Index) -> bool:
        if max(-expr.lowest(x), expr.highest(x)) < 2**31:
            return True
        unbounded, bounded = expr.partition(x, lambda atoms: any(atom.hi - atom.lo == inf for atom in atoms))
        if unbounded not in self._small:
            magnitude = self._magnitude(unbounded)
            reason = "indices fit in 32 bits"
            self._small[unbounded] = magnitude is not None and self.facts.holds(expr.less(magnitude, _SMALL), reason)
        return self._small[unbounded] and max(-expr.lowest(bounded), expr.highest(bounded)) < _SMALL

    def is_below(self, x: Index, limit: Index) -> bool:
        """For choosing among codes that are all right."""
        if (most := self._magnitude(x)) is None or not self.facts.is_host(limit):
            return False
        return self.facts.prefers(expr.less(most, limit), f"{spoken(most)} is below {spoken(limit)}")

    def is_small(self, buffer: Buffer) -> bool:
        """Whether every element is at a byte offset that is a non-negative int32."""
        if buffer not in self._small:
            last = expr.total([(size - 1) * stride for size, stride in zip(buffer.shape, buffer.strides, strict=True)])
            forward = [expr.at_most(0, stride) for stride in buffer.strides]
            small = expr.all_of([*forward, expr.less(last * buffer.dtype.itemsize, _SMALL_BUFFER_BYTES)])
            reason = f"{buffer.label or 'each result'} spans less than 2 GiB, with no negative stride"
            self._small[buffer] = self.facts.holds(small, reason)
        return self._small[buffer]

    def _magnitude(self, x: Index) -> Index | None:
        """A host expression that is at least abs(x), if there is one."""
        if not isinstance(x, Expr):
            return abs(x)
        if x not in self._magnitudes:
            self._magnitudes[x] = self._find_magnitude(x)
        return self._magnitudes[x]

    def _find_magnitude(self, x: Expr) -> Index | None:
        if max(-x.lo, x.hi) < _SMALL:
            return int(max(-x.lo, x.hi))
        if self.facts.is_host(x):
            return expr.maximum(x, -x)
        if x in self.ranges:
            return self._magnitude(self.ranges[x][0])
        operands = x.args if type(x) is Call else list(expr.operands_of(x))
        known = {operand: m for operand in operands if (m := self._magnitude(operand)) is not None}
        if type(x) is Call and x.function in ("floordiv", "mod"):
            return known.get(x.args[x.function == "mod"])
        if type(x) is Var or len(known) < len(set(operands)):
            return None
        if type(x) is Call:
            return (expr.product if x.function == "mul" else expr.total)(known[operand] for operand in operands)
        terms = expr.terms_of(x).items()
        return expr.total([expr.product(known[atom] for atom in atoms) * abs(c) for atoms, c in terms])


def address_of(buffer: Buffer) -> Index:
    """As far as alignment goes."""
    return 0 if buffer.address is None else buffer.address


def _is_constant_along(node: Node, axis: int, depth: int = 8) -> bool:
    if node.op.arity:
        return depth > 0 and all(_is_constant_along(arg, axis, depth - 1) for arg in node.args)
    if node.op in (ops.CONSTANT, ops.NUMBER, ops.VIEW, ops.FROM_SHARED):
        return all(expr.position(axis) not in x.free for x in node.expressions())
    return False
