"""What `torch.compile` puts in its graph for a kernel's call. Only its tracer imports this."""

from __future__ import annotations

import sys
from typing import Any

from rocroller.compiler.arguments import Grid
from rocroller.compiler.kernel import BY_TICKET, Kernel

_compiler = sys.modules["torch"].compiler
# Where a graph breaks at a call, torch would go on to trace our own code.
_dispatch = _compiler.disable(Kernel._dispatch)


def call_kernel(ticket: str, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Grid | None) -> Any:
    return _dispatch(BY_TICKET[ticket], tuple(args), dict(kwargs), None if grid is None else tuple(grid))


_compiler.allow_in_graph(call_kernel)
