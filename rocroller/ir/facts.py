"""What a compile may assume about the arguments, and the guards that record it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from rocroller.ir.errors import Line
from rocroller.ir.expr import Expr, Index, Var, conjuncts, evaluate, not_

_PLAIN = re.compile(r"\([^()]{,60}\)")  # one sum or product


class Guard(NamedTuple):
    """A host condition that held for the example arguments.

    Code is wrong where a required guard fails. Where any other fails it is right, but a new compile would differ."""

    condition: Expr
    required: bool
    reason: str  # in the user's words, as what was assumed
    line: Line | None = None


def spoken(x: Index) -> str:
    """A size in a guard's reason. A long formula would tell the user nothing."""
    if not isinstance(x, Expr) or type(x) is Var or _PLAIN.fullmatch(str(x)):
        return str(x)
    return f"a size that follows from {' and '.join(sorted(map(str, x.free)))}"


class Facts:
    """Answers questions about host expressions from one call's values, and keeps each answer as a guard."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values
        self.guards: dict[Expr, Guard] = {}

    def is_host(self, x: Any) -> bool:
        """Whether the host can compute `x` from the call's arguments."""
        return not isinstance(x, Expr) or all(variable.key in self.values for variable in x.free)

    def example(self, x: Any) -> Any:
        """The value in this call. It records nothing, so a decision made from it needs a guard of its own."""
        return evaluate(x, self.values)

    def decide(self, condition: Index, reason: str, line: Line | None = None) -> bool:
        """The condition's truth, where the code depends on it either way."""
        return self._ask(condition, reason, line, if_true=True, if_false=True)

    def holds(self, condition: Index, reason: str) -> bool:
        """The condition's truth, where only a yes lets the code assume something."""
        return self._ask(condition, reason, None, if_true=True, if_false=False)

    def prefers(self, condition: Index, reason: str) -> bool:
        """The condition's truth, where it only picks among codes that are all right."""
        return self._ask(condition, reason, None, if_true=False, if_false=False)

    def assumes(self, condition: Index) -> bool:
        """Whether the code depends on the condition already."""
        return condition == 1 or (
            isinstance(condition, Expr) and condition in self.guards and self.guards[condition].required
        )

    def _ask(self, condition: Index, reason: str, line: Line | None, *, if_true: bool, if_false: bool) -> bool:
        answer = bool(self.example(condition))
        required = if_true if answer else if_false
        for part in conjuncts(condition if answer else not_(condition)):
            if isinstance(part, Expr) and (part not in self.guards or required > self.guards[part].required):
                self.guards[part] = Guard(part, required, reason, line)
        return answer
