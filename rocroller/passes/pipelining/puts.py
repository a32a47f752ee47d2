"""Stores by the copy engine, of tiles that go through shared memory anyway."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rocroller.ir import expr, ops
from rocroller.ir.builder import Rewriter
from rocroller.ir.nodes import Node
from rocroller.passes.accesses import Indices, contiguous_axis
from rocroller.passes.aliasing import Aliasing
from rocroller.passes.context import Context
from rocroller.passes.layouts.moves import panelled
from rocroller.passes.pipelining.tensor_maps import box_of
from rocroller.passes.simplify import count_uses, live_part


def put_results(grid: Node, indices: Indices, context: Context) -> Node:
    """Barriers do not order the engine's stores, so nothing else in the kernel may touch what they write."""
    if not context.target.has_copy_engine or grid.attrs["workgroup"] % context.target.wave:
        return grid
    uses, aliasing = count_uses(grid.regions[0]), Aliasing(context.facts)
    accesses = [node for node in grid.regions[0].walk() if "buffer" in node.attrs]
    loops = [node for node in grid.regions[0].walk() if node.op in (ops.LOOP, ops.WHILE)]
    repeated = {node for loop in loops for node in loop.regions[0].walk()}

    def is_detour(store: Node) -> bool:
        read = store.args[0]
        return (
            read.op is ops.FROM_SHARED
            and len(store.args) == uses[read] == uses[read.args[0]] == 1
            and (read.attrs["index"], read.attrs["when"]) == (expr.positions(len(read.shape)), 1)
            and read.shape == read.args[0].shape
            and not aliasing.may_overlap_any(
                store.attrs["buffer"], (x.attrs["buffer"] for x in accesses if x is not store)
            )
        )

    class Putter(Rewriter):
        def visit(self, old: Node) -> None:
            self.is_wanted = old.op is ops.STORE and is_detour(old)
            self.is_repeated = old in repeated  # then it could overtake itself
            super().visit(old)

        def rule(self, node: Node) -> Node | Sequence[Node]:
            return (self.is_wanted and self.put(node)) or self.keep(node)

        def put(self, store: Node) -> Node | None:
            copy, along = store.args[0].args[0], contiguous_axis(store.attrs["offset"], store.shape)
            across = [axis for axis, size in enumerate(store.sizes) if size > 1 and axis != along]
            if along is None or len(across) != 1 or indices.widest(store, along) == 1:
                return None
            order = along, *across, *(axis for axis, size in enumerate(store.sizes) if size == 1)
            flat = panelled([store.sizes[axis] for axis in order[:2]], 0, copy.dtype.itemsize)
            arrangement = replace(flat, shape=store.sizes, order=order)
            is_exact = flat.size == arrangement.size and copy.args[0].layout.shape == store.sizes  # type: ignore[union-attr]
            if not is_exact or not (box := box_of(store, arrangement, None, indices)):
                return None
            copy = self.add(copy.with_attrs(arrangement=arrangement))
            self.emit(ops.PUT, (copy,), buffer=box[0].buffer, array=box[0], index=box[1])
            return self.emit(ops.AWAIT_PUTS, (copy,), until_written=self.is_repeated)

    return grid.copy(regions=(live_part(Putter().rewrite_region(grid.regions[0])),))
