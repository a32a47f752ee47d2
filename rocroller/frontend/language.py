"""The names that kernels are written with. Importing the modules also registers NumPy's functions."""

from rocroller.frontend import joining, products, random  # noqa: F401
from rocroller.frontend.access import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_exchange,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xor,
    load,
    store,
)
from rocroller.frontend.control import (
    check,
    cond,
    do_while,
    grid,
    num_programs,
    print,
    program_id,
    range,
    tiles,
    when,
    while_,
    workitem_id,
)
from rocroller.frontend.creation import arange, empty, full, ones, zeros
from rocroller.frontend.elementwise import cdiv, erf, fma, rsqrt, sigmoid
from rocroller.frontend.packed import packed
from rocroller.frontend.reductions import reduce, scan
from rocroller.frontend.rounding import cast
from rocroller.frontend.scaling import block_scale
from rocroller.frontend.sorting import topk
from rocroller.frontend.spans import Span, span
from rocroller.frontend.tensor import Tensor

__all__ = ["Span", "Tensor", "arange", "empty", "full", "ones", "span", "zeros"]
__all__ += ["check", "cond", "do_while", "grid", "print", "range", "tiles", "when", "while_"]
__all__ += ["load", "num_programs", "program_id", "store", "workitem_id"]
__all__ += ["atomic_add", "atomic_and", "atomic_cas", "atomic_exchange"]
__all__ += ["atomic_max", "atomic_min", "atomic_or", "atomic_xor"]
__all__ += ["block_scale", "packed"]
__all__ += ["cast", "cdiv", "erf", "fma", "random", "reduce", "rsqrt", "scan", "sigmoid", "topk"]
