"""Specialising a program on the classes of its arguments."""

from __future__ import annotations

from rocroller.ir.builder import substituting
from rocroller.ir.expr import Call, Index, Var, at_most, equal, free_variables, slope, substitute
from rocroller.ir.facts import Facts
from rocroller.ir.nodes import Program, Role
from rocroller.passes.context import Context


def specialise_strides(program: Program, context: Context) -> Program:
    """Make unit strides constants, mark other strides that are not negative, and merge equal sizes.

    The first lets accesses be vectors. The second lets an address be the sum of unsigned parts."""
    facts = context.facts
    known: dict[Var, Index] = {}
    for buffer in program.buffers:
        if buffer.role is Role.ARGUMENT:
            for axis, stride in enumerate(buffer.strides):
                assert isinstance(stride, Var)
                name = f"the stride of axis {axis} of {buffer.label or buffer.name}"
                if facts.holds(equal(stride, 1), f"{name} is 1"):
                    known[stride] = 1
                elif facts.holds(at_most(0, stride), f"{name} is not negative"):
                    known[stride] = Var(stride.key, 0)
    return substituting(known | _equal_sizes(program, facts)).run(program)


def _equal_sizes(program: Program, facts: Facts) -> dict[Var, Index]:
    """One name for the sizes that tracing found equal, so that equal shapes and indices look equal."""
    sizes = {size for buffer in program.buffers if buffer.role is Role.ARGUMENT for size in buffer.shape}
    same: dict[Var, Index] = {}
    for condition, guard in facts.guards.items():
        if guard.required and type(condition) is Call and condition.function == "zero" and condition.free <= sizes:
            difference = substitute(condition.args[0], same)
            for size in sorted(free_variables([difference]), key=repr, reverse=True):
                other = size - difference if slope(difference, size) == 1 else size + difference
                if (type(other) is Var and other != size) or (type(other) is int and other > 1):
                    same = {name: substitute(value, {size: other}) for name, value in same.items()} | {size: other}
                    break
    return same
