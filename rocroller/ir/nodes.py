"""Programs in structured SSA: nodes, the regions that hold them, and the memory that they use.

Nodes are never changed once their program is complete, so the versions of a program share them."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from rocroller.ir import ops
from rocroller.ir.dtypes import DType, bool_
from rocroller.ir.errors import Line
from rocroller.ir.expr import Expr, Index, Var, highest, maximum, minimum, positions, total
from rocroller.ir.ops import Op

if TYPE_CHECKING:
    from rocroller.ir.layouts import Layout

# A tile's shape is its true one, so at an edge an axis is an expression such as min(128, n - start).
type Shape = tuple[Index, ...]

NO_ATTRIBUTES: dict[str, Any] = {}


class Node:
    """An operation and the value that it gives.

    One with regions gives its values as `results`. It has, like a store, a dtype that means nothing; a store has the
    shape of what it stores. `layout` says which lanes hold a tile's elements, once that is chosen."""

    __slots__ = ("args", "attrs", "dtype", "layout", "line", "op", "regions", "results", "shape")

    def __init__(
        self,
        op: Op,
        args: tuple[Node, ...] = (),
        dtype: DType = bool_,
        shape: Shape = (),
        attrs: dict[str, Any] = NO_ATTRIBUTES,
        line: Line | None = None,
        regions: tuple[Region, ...] = (),
        results: tuple[Node, ...] = (),
        layout: Layout | None = None,
    ) -> None:
        self.op, self.args, self.dtype, self.shape, self.attrs = op, args, dtype, shape, attrs
        self.line, self.regions, self.results, self.layout = line, regions, results, layout

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)} {self.attrs or ''}>"

    def copy(self, **fields: Any) -> Node:
        node = Node(
            self.op, self.args, self.dtype, self.shape, self.attrs, self.line, self.regions, self.results, self.layout
        )
        for name, value in fields.items():
            setattr(node, name, value)
        return node

    def with_attrs(self, **attrs: Any) -> Node:
        return self.copy(attrs=self.attrs | attrs)

    @property
    def value_count(self) -> int:
        """How many operands of a LOAD, STORE or ATOMIC come before its dynamic offsets and mask."""
        return 0 if self.op is ops.LOAD else 2 if self.attrs.get("kind") == "cas" else 1

    @property
    def bound_variables(self) -> tuple[Var, ...]:
        """Those that a GRID or LOOP gives its body, or a BIND gives the nodes after it."""
        return (self.attrs["variable"],) if "variable" in self.attrs else self.attrs.get("variables", ())

    @property
    def sizes(self) -> tuple[int, ...]:
        """The most that a tile can measure along each axis, and at least 1."""
        return tuple([max(int(highest(size)), 1) for size in self.shape])

    @property
    def has_copies(self) -> bool:
        """Whether several threads hold each of its elements."""
        return self.layout is None or any(digit.axis is None for digit in self.layout.threads)

    @property
    def is_single(self) -> bool:
        """Whether it has at most one element."""
        return all(highest(size) <= 1 for size in self.shape)

    def expressions(self) -> Iterator[Expr]:
        """Those in its shape and its attributes."""
        for value in (*self.attrs.values(), self.shape):
            for item in value if type(value) is tuple else (value,):
                if isinstance(item, Expr):
                    yield item

    def map_expressions(self, change: Callable[[Any], Any]) -> Node:
        """A copy with each expression changed, or the node itself if it has none. Regions are left as they are."""

        def changed(value: Any) -> Any:
            if type(value) is tuple:
                return tuple([change(item) if isinstance(item, Expr) else item for item in value])
            return change(value) if isinstance(value, Expr) else value

        if next(self.expressions(), None) is None:
            return self
        return self.copy(shape=changed(self.shape), attrs={name: changed(value) for name, value in self.attrs.items()})


def parameter(dtype: DType, shape: Shape = (), layout: Layout | None = None) -> Node:
    """A new parameter of a region, or a new result of a node."""
    return Node(ops.PARAMETER, (), dtype, shape, layout=layout)


def parameters_like(values: Sequence[Node]) -> tuple[Node, ...]:
    return tuple(parameter(value.dtype, value.shape, value.layout) for value in values)


@dataclass(eq=False, slots=True)
class Region:
    """Nodes in program order. They may use any value defined earlier here or in an enclosing region."""

    params: tuple[Node, ...] = ()
    body: list[Node] = field(default_factory=list)
    yields: tuple[Node, ...] = ()

    def walk(self) -> Iterator[Node]:
        """Every node at any depth, each before those that it encloses."""
        for node in self.body:
            yield node
            for region in node.regions:
                yield from region.walk()

    def outer_values(self) -> list[Node]:
        """Those that it uses and does not define."""
        defined, used = set(self.params), list(self.yields)
        for node in self.walk():
            defined.update((node, *node.results))
            used += node.args
            for region in node.regions:
                defined.update(region.params)
                used += region.yields
        return [value for value in dict.fromkeys(used) if value not in defined]


class Role(enum.Enum):
    ARGUMENT = "argument"  # the caller's array
    RESULT = "result"  # allocated for each call, and returned
    TEMPORARY = "temporary"  # allocated for each call
    STATUS = "status"  # int32 zeros that the host reads later: element i is set when the program's check i fails
    LOG = "log"  # int64 zeros that the host reads later: see `Program.prints`


@dataclass(frozen=True, eq=False, slots=True)
class Buffer:
    """An array in global memory. Offsets count elements from element [0, 0, ...], which is at `address`.

    An argument's sizes, strides and address are variables, which each call binds. Other buffers are C-contiguous and
    aligned to 256 bytes, and overlap nothing."""

    name: str  # a Python identifier, unique in the program
    role: Role
    dtype: DType
    shape: Shape
    strides: Shape
    address: Var | None = None
    label: str = ""  # what the user calls it
    ends_in_zeros: bool = False  # each row holds zeros from where loads of it end to a whole number of vectors

    def __repr__(self) -> str:
        return self.name

    @staticmethod
    def argument(name: str, dtype: DType, rank: int, label: str = "") -> Buffer:
        shape = tuple(Var(f"{name}_size{axis}", 0) for axis in range(rank))
        strides = tuple(Var(f"{name}_stride{axis}") for axis in range(rank))
        return Buffer(name, Role.ARGUMENT, dtype, shape, strides, Var(f"{name}_address", 0), label)

    @staticmethod
    def allocated(name: str, role: Role, dtype: DType, shape: Shape) -> Buffer:
        return Buffer(name, role, dtype, shape, contiguous_strides(shape))

    @property
    def whole(self) -> Index:
        """The offset at which a load or store of the buffer's own shape finds each element."""
        return total([index * stride for index, stride in zip(positions(len(self.shape)), self.strides, strict=True)])

    def reach(self) -> tuple[Index, Index]:
        """The bytes that a buffer with any elements touches, from `address`: the first, and one past the last."""
        steps = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        first, last = total([minimum(step, 0) for step in steps]), total([maximum(step, 0) for step in steps])
        return first * self.dtype.itemsize, (last + 1) * self.dtype.itemsize


def contiguous_strides(shape: Shape) -> Shape:
    strides: list[Index] = [1]
    for size in reversed(shape[1:]):
        strides.append(strides[-1] * size)
    return tuple(reversed(strides))[: len(shape)]


class Check(NamedTuple):
    """What the host raises when a kernel reports a failure."""

    error: str  # "IndexError" or "KernelAssertionError"
    message: str
    line: Line | None


class Print(NamedTuple):
    """What the host prints for a record in the log: the text, with a value between each two pieces."""

    pieces: tuple[str, ...]
    values: tuple[tuple[DType, int], ...]  # each value's dtype and rank


@dataclass(frozen=True, eq=False, slots=True)
class Program:
    """A traced function at any stage of lowering."""

    name: str  # the function's, as the user wrote it
    buffers: tuple[Buffer, ...]
    body: Region
    tile_sizes: tuple[Var, ...] = ()  # steps of grids and loops that are the compiler's to choose
    checks: tuple[Check, ...] = ()
    # The log's element 0 counts the elements claimed after it. A record holds the index of its print, then for each
    # value its sizes, and the bits of its elements in C order. Records that would pass the log's end are left out.
    prints: tuple[Print, ...] = ()
