"""What a function reads from Python besides its arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Dependencies:
    def __init__(self, function: Callable[..., Any], arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    def checker(self) -> Callable[[], bool] | None:
        return None
