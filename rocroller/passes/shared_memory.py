"""Giving each use of shared memory an address."""

from __future__ import annotations

from rocroller.ir import ops
from rocroller.ir.builder import Rewriter
from rocroller.ir.errors import ResourceError
from rocroller.ir.nodes import Node, Program, Region
from rocroller.passes.accesses import Indices
from rocroller.passes.context import Context
from rocroller.passes.grids import map_kernels
from rocroller.passes.simplify import count_uses

_ALIGNMENT = 1024  # after which every swizzle repeats
_UNSHARED_BYTES = 8 << 10  # up to these, nothing is reused, since reuse costs a barrier


def allocate_shared(program: Program, context: Context) -> Program:
    """Place each user of shared memory at the lowest address that is free for as long as it lives."""

    def allocate(grid: Node, indices: Indices) -> Node:
        region = grid.regions[0]
        lives = _lifetimes(region)
        addresses, total = _first_fit(lives, may_reuse=grid.attrs["cluster"] == 1)
        if total > context.target.shared_bytes:
            largest = max(lives, key=lambda node: node.attrs["shared_bytes"])
            cause = (
                f"These tiles need {total} bytes of shared memory at once, and {context.target.name} has "
                f"{context.target.shared_bytes}. The largest takes {largest.attrs['shared_bytes']}."
            )
            raise ResourceError.at(cause, largest.line, "use smaller tiles")

        class Placer(Rewriter):
            def visit(self, old: Node) -> None:
                self.address = addresses.get(old)
                super().visit(old)

            def rule(self, node: Node) -> Node:
                if "shared_bytes" in node.attrs:
                    placed = (
                        {}
                        if self.address is None
                        else {"address": self.address, "shared_bytes": node.attrs["shared_bytes"]}
                    )
                    node = node.copy(attrs={k: v for k, v in node.attrs.items() if k != "shared_bytes"} | placed)
                return self.keep(node)

        body = Placer().rewrite_region(region) if lives else region
        return grid.copy(attrs=grid.attrs | {"shared_total": total}, regions=(body,))

    return map_kernels(program, context, allocate)


def storage_of(copy: Node) -> Node:
    """The node that has a copy's address."""
    return copy.args[0] if copy.op in (ops.STAGE, ops.FILL) else copy


def _lifetimes(body: Region) -> dict[Node, list[int]]:
    """The first and the last moment at which each node needs its memory."""
    lives: dict[Node, list[int]] = {}
    uses = count_uses(body)
    clock = 0

    def visit(region: Region) -> set[Node]:
        nonlocal clock
        used: set[Node] = set()
        for node in region.body:
            clock += 1
            start = clock
            if "shared_bytes" in node.attrs and (node.op is not ops.ATOMIC or uses[node]):
                lives[node] = [clock, clock]
            copies = {storage_of(arg) for arg in node.args if "arrangement" in arg.attrs}.union(
                *map(visit, node.regions)
            )
            for copy in copies:
                if lives[copy][0] < start:  # a loop reads it on every trip
                    lives[copy][1] = clock
            used |= copies
        return used

    visit(body)
    return lives


def _first_fit(lives: dict[Node, list[int]], may_reuse: bool) -> tuple[dict[Node, int], int]:
    sizes = {node: -(-node.attrs["shared_bytes"] // _ALIGNMENT) * _ALIGNMENT for node in lives}
    reuses = may_reuse and sum(sizes.values()) > _UNSHARED_BYTES
    addresses: dict[Node, int] = {}
    for node, (first, _) in lives.items():
        address = 0
        for other in sorted(addresses, key=addresses.__getitem__):
            is_alive = not reuses or lives[other][1] >= first
            if is_alive and addresses[other] < address + sizes[node]:
                address = max(address, addresses[other] + sizes[other])
        addresses[node] = address
    return addresses, max((addresses[node] + sizes[node] for node in lives), default=0)
