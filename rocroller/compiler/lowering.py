"""From a traced program to code for one target, with smaller tiles each time that it does not fit."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from rocroller.compiler import targets
from rocroller.ir.config import Config
from rocroller.ir.errors import ResourceError
from rocroller.ir.expr import Expr, evaluate
from rocroller.ir.facts import Facts, Guard
from rocroller.ir.nodes import Program
from rocroller.ir.plan import Binary
from rocroller.ir.target import Target
from rocroller.passes.context import Context
from rocroller.runtime.executable import Executable


def first_broken(guards: Iterable[Guard], values: Mapping[str, Any]) -> Guard | None:
    memo: dict[Expr, Any] = {}
    for guard in guards:
        try:
            if not evaluate(guard.condition, values, memo):
                return guard
        except (ArithmeticError, ValueError):  # as when a number that was finite in the example is not
            return guard
    return None


def _run_passes(program: Program, context: Context, until: str | None = None) -> Program:
    from rocroller.passes import pipeline

    return pipeline.lower(program, context, until, verify=os.environ.get("ROCROLLER_VERIFY", "0") not in ("", "0"))


def _context(target: Target, config: Config, values: Mapping[str, Any], guards: Iterable[Guard], shrink: int) -> Context:
    facts = Facts(values)
    facts.guards.update((guard.condition, guard) for guard in guards)
    return Context(target, config, facts, shrink)


class Lowering:
    """Code for a traced program. It is right wherever its required guards hold, and our choice wherever all do."""

    def __init__(self, traced: Program, assumed: tuple[Guard, ...], context: Context) -> None:
        self.traced, self._assumed, self.context = traced, assumed, context
        self.target = target = context.target
        self.lowered = _run_passes(traced, context)
        self.binary: Binary = targets.backend_of(target).compile_program(self.lowered, target, context.config)
        self.guards = tuple(context.facts.guards.values())
        self.required = tuple(guard for guard in self.guards if guard.required)
        self.executable = Executable(self.lowered, self.binary.code_object, target.most_workitems)

    @property
    def spills(self) -> int:
        return sum(kernel.spills for kernel in self.binary.kernels)

    def after(self, name: str) -> Program:
        """The program as the named pass left it. The passes run again, so that no stage need be kept."""
        old = self.context
        return _run_passes(self.traced, _context(old.target, old.config, old.facts.values, self._assumed, old.shrink), name)


def lower(
    program: Program, assumed: tuple[Guard, ...], target: Target, config: Config, values: Mapping[str, Any]
) -> Lowering:
    """The first attempt that spills nothing, else the one that spills least. `assumed` holds the trace's guards."""
    fitting: list[Lowering] = []
    shrink = 0
    while True:
        context = _context(target, config, values, assumed, shrink)
        try:
            fitting.append(Lowering(program, assumed, context))
        except ResourceError:
            if not fitting and not context.can_shrink:
                raise
        if fitting and not (fitting[-1].spills and context.can_shrink):
            return min(fitting, key=lambda attempt: attempt.spills)
        shrink += 1
