"""Specialising a program on the classes of its arguments."""

from __future__ import annotations

from rocroller.ir.builder import substituting
from rocroller.ir.expr import Index, Var, at_most, equal
from rocroller.ir.nodes import Program, Role
from rocroller.passes.context import Context


def specialise_strides(program: Program, context: Context) -> Program:
    """Make unit strides constants, and mark other strides that are not negative.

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
    return substituting(known).run(program)
