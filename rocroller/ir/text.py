"""Programs as text, for people to read."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

from rocroller.ir import ops
from rocroller.ir.nodes import Node, Program, Region

_UNREMARKABLE = {"when": 1, "immediate": 0, "instruction": None}
_WRITE_AND_GIVE = (ops.ATOMIC, ops.GLOBAL_ATOMIC, ops.GROUP_MMA)


def format_program(program: Program) -> str:
    lines = [f"program {program.name!r}"]
    lines += [f"  {b.role.value} {b.name}: {b.dtype}{list(b.shape)} {b.label}".rstrip() for b in program.buffers]
    return "\n".join([*lines, *_Printer().region(program.body, "  "), ""])


class _Printer:
    def __init__(self) -> None:
        self.numbers: dict[Node, int] = {}

    def names(self, values: Iterable[Node]) -> str:
        return ", ".join(f"%{self.numbers.setdefault(value, len(self.numbers))}" for value in values)

    def definitions(self, values: Iterable[Node]) -> str:
        return ", ".join(f"{self.names([v])}: {v.dtype}{list(v.shape) or ''}" for v in values)

    def region(self, region: Region, indent: str) -> Iterator[str]:
        if region.params:
            yield f"{indent}given {self.definitions(region.params)}"
        for node in region.body:
            yield indent + self.node(node)
            for place, inner in enumerate(node.regions):
                if place:
                    yield f"{indent}else"
                yield from self.region(inner, indent + "  ")
        if region.yields:
            yield f"{indent}yield {self.names(region.yields)}"

    def node(self, node: Node) -> str:
        gives_nothing = node.op is ops.BIND or (node.op.effect is ops.Effect.WRITES and node.op not in _WRITE_AND_GIVE)
        defined = self.definitions(node.results if node.regions or gives_nothing else [node])
        operands = [self.names(node.args)] if node.args else []
        operands += [f"{name}={value}" for name, value in node.attrs.items() if value != _UNREMARKABLE.get(name, ...)]
        text = f"{defined}{' = ' if defined else ''}{node.op}({', '.join(operands)})"
        if node.layout:
            text += f" in {node.layout}"
        return text + (f"  # {os.path.basename(node.line.file)!r}:{node.line.number}" if node.line else "")
