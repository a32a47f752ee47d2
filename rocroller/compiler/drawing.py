"""A program in Graphviz's DOT: its control graph, its coordinate graphs, and which operation uses which."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from rocroller.ir.coordinates import CoordinateGraph
from rocroller.ir.layouts import Arrangement, Layout
from rocroller.ir.nodes import Buffer, Node, Program, Region

_LONGEST_ATTRIBUTE = 48


def format_dot(program: Program) -> str:
    drawing = _Drawing()
    control = list(drawing.region(program.body))
    lines = [
        f"digraph {_quoted(program.name)} {{",
        "node [shape=box, fontsize=10]",
        *_cluster("control", "control graph", control),
        *_cluster("coordinates", "coordinate graph", drawing.coordinates),
        *drawing.edges,
        "}",
    ]
    return "\n".join(lines) + "\n"


def _quoted(*lines: str) -> str:
    """Graphviz reads backslashes and HTML's entities in a label, so both are escaped."""
    printable = ("".join(c if c.isprintable() else "?" for c in line) for line in lines)
    return '"' + "\\n".join(re.sub(r'["\\]', r"\\\g<0>", line).replace("&", "&amp;") for line in printable) + '"'


def _cluster(name: str, label: str, statements: list[str]) -> list[str]:
    return [f"subgraph cluster_{name} {{", f"  label={_quoted(label)}", *[f"  {each}" for each in statements], "}"]


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_ATTRIBUTE else text[: _LONGEST_ATTRIBUTE - 3] + "..."


class _Drawing:
    """Solid edges carry values, dotted ones lead into a body, and dashed ones are the mapping."""

    def __init__(self) -> None:
        self.coordinates: list[str] = []
        self.edges: list[str] = []
        self._names: dict[Any, str] = {}

    def _name(self, thing: Any) -> str:
        return self._names.setdefault(thing, f"n{len(self._names)}")

    def region(self, region: Region) -> Iterator[str]:
        for node in (*region.params, *region.body):
            yield from self._node(node)

    def _node(self, node: Node) -> Iterator[str]:
        name = self._name(node)
        title = node.op.name if node.regions else f"{node.op.name}: {node.dtype}"
        details = [_shortened(f"{key}={value}") for key, value in node.attrs.items()]
        yield f"{name} [label={_quoted(title, *details)}]"
        self.edges += [f"{self._name(arg)} -> {name}" for arg in node.args]
        for used in (node.layout, *node.attrs.values()):
            if isinstance(used, (Layout, Arrangement, Buffer)):
                self.edges.append(f"{name} -> {self._mapped(used)} [style=dashed, constraint=false]")
        for region in node.regions:
            yield from _cluster(self._name(region), node.op.name, list(self.region(region)))
            for first in (*region.params, *region.body[:1]):
                self.edges.append(f"{name} -> {self._name(first)} [style=dotted]")
            for value, result in zip(region.yields[::-1], node.results[::-1], strict=False):
                self.edges.append(f"{self._name(value)} -> {self._name(result)}")
        for result in node.results:
            yield f"{self._name(result)} [label={_quoted(f'result: {result.dtype}')}, shape=ellipse]"

    def _mapped(self, used: Layout | Arrangement | Buffer) -> str:
        is_new, name = used not in self._names, self._name(used)
        if is_new and isinstance(used, Buffer):
            label = _quoted(used.label or used.name, f"shape {list(used.shape)}", f"strides {list(used.strides)}")
            self.coordinates.append(f"{name} [label={label}, shape=cylinder]")
        elif is_new and not isinstance(used, Buffer):
            title = "registers" if isinstance(used, Layout) else "shared memory"
            self.coordinates += _cluster(name, title, list(_graph(name, used.graph, str(used))))
        return name


def _graph(name: str, graph: CoordinateGraph, summary: str) -> Iterator[str]:
    yield f"{name} [label={_quoted(summary)}, shape=note]"
    for dimension in dict.fromkeys(each for edge in graph.edges for each in (*edge.sources, *edge.results)):
        yield f"{name}_{dimension} [label={_quoted(dimension)}, shape=ellipse]"
    for number, edge in enumerate(graph.edges):
        step = f"{name}_{number}"
        yield f"{step} [label={_quoted(type(edge).__name__, *map(str, edge[2:]))}]"
        yield from (f"{name}_{source} -> {step}" for source in edge.sources)
        yield from (f"{step} -> {name}_{result}" for result in edge.results)
    yield from (f"{name}_{output} -> {name}" for output in graph.outputs)
