"""The proxies that a kernel's function is called on, and Python's and NumPy's protocols for them.

What each protocol does is registered by the other modules, with `handles`."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import numpy as np

from rocroller.frontend.state import Scope, enter, is_tracing, refusal
from rocroller.ir import dtypes, expr, limits
from rocroller.ir.dtypes import DType
from rocroller.ir.errors import TraceError, describe
from rocroller.ir.expr import Expr, Index, Var
from rocroller.ir.nodes import Buffer, Node, Shape

_Handler = TypeVar("_Handler", bound=Callable[..., Any])
ASSIGN_IN_PLACE = "make a tile before it with `rr.zeros` or `rr.full`, and assign in place: `x[...] = v`, `x += v`"
_UNKNOWN_ARGUMENT = r"\S+ (?:got an unexpected keyword argument ('\w+')|takes .* positional argument)"
_HANDLERS: dict[Any, Callable[..., Any]] = {}


def handles(*functions: Any) -> Callable[[_Handler], _Handler]:
    """Register what NumPy's or Python's functions do to tensors."""

    def register(handler: _Handler) -> _Handler:
        _HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


class Cell:
    """Elements that can be assigned: a value, a formula over positions, or memory. One with none of them is unset.

    Every name for a tile, and every view of a tensor, shares one cell."""

    __slots__ = ("buffer", "dims", "dtype", "formula", "line", "name", "node", "packed", "scope", "tiled", "update")

    def __init__(
        self, scope: Scope, dims: Shape, dtype: DType, formula: Any = None, buffer: Buffer | None = None
    ) -> None:
        limits.require_rank(len(dims))
        self.scope, self.dims, self.dtype, self.formula, self.buffer = scope, dims, dtype, formula, buffer
        self.node: Node | None = None
        self.tiled = scope.tiled
        self.line = scope.trace.line
        self.name = ""  # of the buffer that it will have if it moves to memory
        self.packed: Any = None  # the bytes that hold its elements instead, as a `packed.Packed`
        self.update: Any = None  # how far a tile has got through `tensor[key] += addend`


def _call(function: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_tracing():
        for arg in args:
            if isinstance(arg, Tensor):
                arg.refuse_outside_scope()
    enter()
    out = kwargs.pop("out", None) if kwargs else None
    try:
        result = _HANDLERS[function](*args, **kwargs)
    except TypeError as error:
        if not (unknown := re.match(_UNKNOWN_ARGUMENT, str(error))):
            raise
        what = f"The argument {unknown[1]}" if unknown[1] else "The last positional argument"
        raise refusal(f"{what} of this function is not supported in a kernel.") from None
    return result if out is None else _HANDLERS["out"](out[0] if type(out) is tuple else out, result)


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: _call(function, self, *args, **kwargs)


def _variadic(function: Any) -> Callable[..., Any]:
    """A method that takes a tuple, or its items one by one."""
    return lambda self, *items: _call(function, self, *((items,) if len(items) > 1 else items))


def _operator(ufunc: np.ufunc, name: str) -> Callable[..., Any]:
    """`name` is the host function that does the same to Python's numbers."""
    return lambda *operands: _call("operator", ufunc, name, *operands)


def _operators(ufunc: np.ufunc, name: str) -> tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any]]:
    return (
        _operator(ufunc, name),
        lambda self, other: _call("operator", ufunc, name, other, self),
        lambda self, other: _call("in place", ufunc, name, self, other),
    )


def _equality(ufunc: np.ufunc, name: str) -> Callable[..., Any]:
    compare = _operator(ufunc, name)
    return lambda self, other: NotImplemented if other is None or isinstance(other, str) else compare(self, other)


class Tensor:
    """An array inside a kernel, or a tile of one. It has no elements until the kernel runs."""

    __slots__ = ("cell", "coordinates", "dims", "dtype", "offset", "scope", "weak", "writeable")

    def __init__(self, cell: Cell, dtype: DType, weak: bool = False) -> None:
        self.cell, self.dtype, self.weak = cell, dtype, weak
        self.dims, self.scope = cell.dims, cell.scope
        # A view says where each of its elements is in the cell: by axis, and as an offset were the cell in memory.
        self.coordinates: tuple[Index, ...] | None = None
        self.offset: Index | None = None
        self.writeable = True

    def refuse_outside_scope(self) -> NoReturn:
        scope, made = self.scope, self.cell.line
        if scope.outer is None or not scope.trace.root.open:
            raise refusal(
                f"This value, from {made}, belongs to a call of a kernel that is not the one being traced.",
                "return it from that kernel, and pass the result on",
            )
        raise refusal(
            f"This value was made at {made}, inside the {scope.kind} at {scope.line}, and does not outlive one run "
            "of that body.",
            ASSIGN_IN_PLACE,
        )

    @property
    def shape(self) -> tuple[Any, ...]:
        shape: tuple[Any, ...] = _call(np.shape, self)
        return shape

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    size = property(_method(np.size))
    T = property(_method(np.transpose))
    mT = property(_method(np.matrix_transpose))
    real = property(_method(np.real))

    __add__, __radd__, __iadd__ = _operators(np.add, "add")
    __sub__, __rsub__, __isub__ = _operators(np.subtract, "sub")
    __mul__, __rmul__, __imul__ = _operators(np.multiply, "mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide, "truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide, "floor_quotient")
    __mod__, __rmod__, __imod__ = _operators(np.remainder, "remainder")
    __pow__, __rpow__, __ipow__ = _operators(np.power, "pow")
    __and__, __rand__, __iand__ = _operators(np.bitwise_and, "and_")
    __or__, __ror__, __ior__ = _operators(np.bitwise_or, "or_")
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor, "xor_")
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift, "lshift")
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift, "rshift")
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul, "")
    __divmod__, __rdivmod__ = _operators(np.divmod, "")[:2]
    __lt__, __le__ = _operator(np.less, "lt"), _operator(np.less_equal, "le")
    __gt__, __ge__ = _operator(np.greater, "gt"), _operator(np.greater_equal, "ge")
    __eq__, __ne__ = _equality(np.equal, "eq"), _equality(np.not_equal, "ne")
    __neg__, __pos__ = _operator(np.negative, "neg"), _operator(np.positive, "pos")
    __abs__, __invert__ = _operator(np.absolute, "abs"), _operator(np.invert, "invert")
    __getitem__, __setitem__ = _method(operator.getitem), _method(operator.setitem)

    astype, view, copy, fill = _method(np.astype), _method("view"), _method(np.copy), _method("fill")
    __copy__ = copy
    clip, round, dot = _method(np.clip), _method(np.round), _method(np.dot)
    sum, prod, max, min = _method(np.sum), _method(np.prod), _method(np.max), _method(np.min)
    mean, var, std = _method(np.mean), _method(np.var), _method(np.std)
    any, all, argmax, argmin = _method(np.any), _method(np.all), _method(np.argmax), _method(np.argmin)
    cumsum, cumprod = _method(np.cumsum), _method(np.cumprod)
    sort, argsort, searchsorted = _method("sort in place"), _method(np.argsort), _method(np.searchsorted)
    reshape, transpose = _variadic(np.reshape), _variadic(np.transpose)
    swapaxes, squeeze, ravel, flatten = _method(np.swapaxes), _method(np.squeeze), _method(np.ravel), _method("flatten")
    repeat, take = _method(np.repeat), _method(np.take)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "__call__":
            return _call("ufunc", ufunc, *inputs, **kwargs)
        if (ufunc, method) not in _HANDLERS:
            raise refusal(f"np.{ufunc.__name__}.{method} is not supported in a kernel.")
        return _call((ufunc, method), *inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in _HANDLERS:
            name = f"{function.__module__.replace('numpy', 'np')}.{function.__name__}"
            raise refusal(f"{name} is not supported in a kernel.", "call it outside, or write it with what is")
        return _call(function, *args, **kwargs)

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise _MissingAttribute(describe(f"The attribute `{name}` of arrays is not supported in a kernel."))
        raise AttributeError(describe(f"A tensor has no attribute `{name}`."))

    def __len__(self) -> int:
        if not self.dims:
            raise TypeError(describe("A scalar has no length, and cannot be iterated over."))
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return iter([self[i] for i in range(len(self))])

    def __contains__(self, item: object) -> bool:
        raise refusal("Python cannot search a tensor: it has no value until the kernel runs.", "write `(x == v).any()`")

    def __hash__(self) -> int:
        raise refusal(
            "A device value cannot be a key: it has no value until the kernel runs.", "index a tensor with it"
        )

    def __bool__(self) -> bool:
        raise refusal(
            "Python cannot branch on a device value: it has none until the kernel runs.",
            "choose per element with `np.where`, `np.minimum`, `&`, `|` and `~`, or branch with `@rr.when(condition)`, "
            "`rr.cond`, `rr.while_` or `rr.check`",
        )

    def __index__(self) -> int:
        raise refusal(
            "Python needs an int here, but a device value has none until the kernel runs.",
            "loop with `rr.range`, and index tensors rather than lists or NumPy arrays",
        )

    def _elements(self) -> Any:
        if not self.scope.open:
            self.refuse_outside_scope()
        elements = self.scope.trace.peek(self)
        if elements is None:
            raise refusal(
                "Python needs this tensor's value, but it has none until the kernel runs.",
                "use NumPy's functions rather than `math`, and `.astype` to convert; `f.reference` runs on real values",
            )
        return elements

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self._elements(), dtype)

    def __int__(self) -> int:
        return int(self._elements())

    def __float__(self) -> float:
        return float(self._elements())

    def item(self) -> Any:
        return np.asarray(self._elements()).item()

    def __repr__(self) -> str:
        elements = self.scope.trace.peek(self) if self.scope.open else None
        return f"Tensor({self.dtype}{spell_dims(self.dims, self.scope)})" if elements is None else str(elements)

    def __format__(self, specification: str) -> str:
        return format(self._elements(), specification) if specification else str(self)


class _MissingAttribute(TraceError, AttributeError):
    """A refusal that `hasattr` understands."""


class Number(Tensor):
    """A size, an index or a number argument. Like Python's numbers, it never changes.

    Where Python needs the value of one that the host knows, the kernel is specialised on it."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(n, int)` answers as it would outside a kernel."""
        return {"b": bool, "i": int, "f": float}[self.dtype.kind] if self.weak else self.dtype.type

    @property
    def on_host(self) -> bool:
        return self.scope.outer is None and self.scope.trace.facts.is_host(self.cell.formula)

    def _specialised(self, value: Any) -> Any:
        """The value of an expression of this number, with a guard that it stays the same."""
        if not self.scope.open:
            self.refuse_outside_scope()
        trace = enter()
        example = trace.facts.example(value)
        if self.weak and self.dtype == dtypes.int64:
            if type(value) is Var and type(example) is int:
                trace.pinned[value] = example
            example = int(example)
            same = expr.equal(value, example)
        else:
            plain = example.item() if isinstance(example, np.generic) else example
            same = expr.call("identical", expr.call(type(plain).__name__, value), plain, lo=0, hi=1)
        trace.facts.decide(same, f"a number that Python needed is {example}", trace.line)
        return example

    def _elements(self) -> Any:
        return self._specialised(self.cell.formula) if self.on_host else super()._elements()

    def __bool__(self) -> bool:
        if not self.on_host:
            return super().__bool__()
        truth = self if self.dtype == dtypes.bool_ else self != 0
        if not isinstance(truth, Number):
            return bool(truth)
        trace = enter()
        return trace.facts.decide(truth.cell.formula, "a condition that Python tested comes out the same", trace.line)

    def __index__(self) -> int:
        if not self.on_host:
            return super().__index__()
        if self.dtype in dtypes.FLOATS:
            raise TypeError(describe("A float cannot be interpreted as an integer."))
        return int(self._elements())

    def __int__(self) -> int:
        if self.on_host and self.dtype in dtypes.FLOATS:
            return int(self._specialised(expr.call("int", self.cell.formula)))
        return super().__int__()

    def __hash__(self) -> int:
        return hash(self._elements()) if self.on_host else super().__hash__()

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._elements(), digits)

    def __trunc__(self) -> int:
        return int(self)

    def bit_length(self) -> Any:
        return _call("bit_length", self)

    def __str__(self) -> str:
        return str(self._elements()) if self.on_host and self.scope.open else repr(self)

    def __repr__(self) -> str:
        if self.on_host:
            return f"Number({self.scope.trace.facts.example(self.cell.formula)} in this call)"
        return super().__repr__()


def spell_dims(dims: Shape, scope: Scope) -> str:
    """A shape in the user's terms: this call's sizes, and the lines of spans."""

    def spell(size: Index) -> str:
        if scope.trace.facts.is_host(size):
            return str(scope.trace.facts.example(size))
        span = scope.trace.spans.get(size) if isinstance(size, Expr) else None
        return repr(span) if span else "a size known on the device"

    return f"({', '.join(map(spell, dims))}{',' * (len(dims) == 1)})"
