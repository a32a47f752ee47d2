"""What `torch.compile` puts in its graph for a kernel's call. Only its tracer imports this."""

from __future__ import annotations

import sys
from typing import Any

from rocroller.compiler.arguments import Grid
from rocroller.compiler.kernel import BY_TICKET


def call_kernel(ticket: str, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Grid | None) -> Any:
    return BY_TICKET[ticket]._dispatch(tuple(args), dict(kwargs), None if grid is None else tuple(grid))


sys.modules["torch"].compiler.allow_in_graph(call_kernel)
