"""Choosing a layout for each of a kernel's tiles.

Tiles that meet element by element form a group, which has one layout. Products choose first, then the largest groups,
by how they access memory; each choice spreads through views and reductions, so that those cost nothing.

Two kinds of tile have no layout. One with a single element is held by every thread. A free one is made of indices,
constants and single elements alone, and is computed in whatever layout its user has."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import prod

from rocroller.ir import expr, ops
from rocroller.ir.dtypes import PACKED_WIDTHS
from rocroller.ir.layouts import Digit, Layout
from rocroller.ir.nodes import Node
from rocroller.ir.target import GroupScheme
from rocroller.passes.accesses import LINE_BYTES, VECTOR_BYTES, Indices, contiguous_axis
from rocroller.passes.context import Context
from rocroller.passes.layouts.schemes import Operands, Scheme, blocked, by_rows, group_scheme, in_pairs, product_scheme
from rocroller.passes.layouts.views import Following, links
from rocroller.passes.layouts.workgroups import choose_team
from rocroller.passes.narrow.compact import Rate
from rocroller.passes.simplify import axis_map
from rocroller.passes.tiling import next_power_of_two

ACCESSES = (ops.LOAD, ops.STORE, ops.ATOMIC)
_MOST_PACKED = 4  # elements that it takes to fill whole bytes
_LEAST_OPERAND_RUN = 4  # bytes that a lane loads of a product's small operand, even if other lanes load them too
_TINY = 4  # elements along an axis, such as a point's coordinates
_SHUFFLED_LANES = 16
_MANY_REDUCTIONS = 8
_MOST_FREE_VIEWS = 16
_SEVERAL = 2
_SCANNED_RUN = 16  # adjacent elements in a lane, where combining costs more than the accesses lose
_CHEAP = (
    ops.ADD,
    ops.MULTIPLY,
    ops.MAXIMUM,
    ops.MINIMUM,
    ops.AND,
    ops.OR,
    ops.XOR,
    ops.FMA,
    ops.WHERE,
    *ops.COMPARISONS,
)
_SUMMED_RUN_BYTES = 8  # that a lane should write at once, where a product reads across the rows that were loaded


@dataclass(eq=False, slots=True)
class _Group:
    sizes: tuple[int, ...]
    members: list[Node]
    layout: Layout | None = None
    followers: list[tuple[Node, Following]] = field(default_factory=list)
    denser: list[tuple[Node, int, Rate]] = field(default_factory=list)  # followers with fewer elements along an axis
    summed: tuple[int, int] | None = None  # an axis that a product sums over, and the run wanted along it


def fastest_axis(access: Node) -> int | None:
    return contiguous_axis(access.attrs["offset"], access.shape)


def _fastest_loaded(tile: Node, depth: int = 8) -> int | None:
    """The axis along which a tile's elements were adjacent in memory."""
    if tile.op is ops.LOAD:
        return fastest_axis(tile)
    axes = axis_map(tile) if tile.op is ops.VIEW else range(len(tile.shape)) if tile.op.arity else None
    found = (_fastest_loaded(arg, depth - 1) for arg in tile.args if axes and depth)
    return next((axes[axis] for axis in found if axes and axis is not None), None)


class LayoutChoice:
    def __init__(self, grid: Node, indices: Indices, context: Context) -> None:
        self.indices, self.context, self.target = indices, context, context.target
        self.groups: dict[Node, _Group] = {}
        self.schemes: dict[Node, Scheme | GroupScheme] = {}
        self.views: dict[Node, dict[Node, int]] = {}  # by free tile: those it is made of, and the views behind each
        nodes = list(grid.regions[0].walk())
        for node in nodes:
            self.enrol(node)
        for node in nodes:
            self.connect(node)
        self.team = choose_team([_operand(node) for node in self.groups], grid, context)
        self.threads = self.team.threads
        self.choose_for_products([node for node in nodes if node.op is ops.DOT])
        for group in sorted(dict.fromkeys(self.groups.values()), key=_precedence, reverse=True):
            if group.layout is None and (layout := self.beside_sources(group)):
                self.spread(group, layout)
            if group.layout is None:
                accesses = [node for node in group.members if node.op in ACCESSES]
                dense, reduced = self.dense_accesses(group), _reduced_axes(group)
                scanned = _costly_scan_axis(group)
                layout = self.streaming(group.sizes, accesses, group.summed, dense, reduced=reduced, scanned=scanned)
                self.spread(group, layout)

    def __getitem__(self, node: Node) -> Layout | None:
        group = self.groups.get(node)
        return group.layout if group else None

    # Groups

    def enrol(self, node: Node) -> None:
        is_computed = node.op.arity or node.op is ops.VIEW or node.op is ops.CONSTANT or node.op is ops.NUMBER
        if is_computed and self.groups.keys().isdisjoint(node.args) and self.may_be_free(node):
            return
        for tile in (node, *node.results, *(param for region in node.regions for param in region.params)):
            if not _operand(tile).is_single:
                self.groups[tile] = _Group(_operand(tile).sizes, [tile])

    def may_be_free(self, node: Node) -> bool:
        """Each view of a free tile computes it again, so views of views, as in a sort, would take exponential time."""
        behind = {view: count for arg in node.args for view, count in self.views.get(arg, {}).items()}
        if node.op is ops.VIEW:
            behind = {} if node.args[0].is_single else {node: 1 + sum(behind.values())}
        if behind and not node.is_single:
            self.views[node] = behind
        return sum(behind.values()) <= _MOST_FREE_VIEWS

    def join(self, tiles: Iterable[Node]) -> None:
        groups = sorted({self.groups[x]: None for x in tiles if x in self.groups}, key=lambda g: -len(g.members))
        for other in groups[1:]:
            groups[0].sizes = tuple(map(max, groups[0].sizes, other.sizes))
            groups[0].members += other.members
            groups[0].followers += other.followers
            groups[0].denser += other.denser
            self.groups.update(dict.fromkeys(other.members, groups[0]))

    def follow(self, leader: Node, follower: Node, how: Following) -> None:
        if leader in self.groups and follower in self.groups:
            self.groups[leader].followers.append((follower, how))

    def connect(self, node: Node) -> None:
        if node.op.effect is ops.Effect.NESTED:
            flows = [node.args] if node.op is not ops.BRANCH else []
            flows += [values for region in node.regions for values in (region.params, region.yields) if values]
            for place in range(1, len(node.results) + 1):
                self.join(values[-place] for values in (node.results, *flows))
        elif node.op is ops.VIEW:
            for leader, follower, how, thinning in links(node):
                self.follow(leader, follower, how)
                if thinning and leader in self.groups and follower in self.groups:
                    self.groups[leader].denser.append((follower, *thinning))
        elif node.op is ops.LOOK_UP:
            self.join((node, *node.args[1:]))
        elif node.op is ops.REDUCE:
            self.join((node, *node.args))
            self.join(node.results)
            self.follow(node, node.results[0], lambda layout: layout.with_axes(kept_axes(node)))
        else:
            self.join((node, *node.results, *(node.args[2:3] if node.op is ops.DOT else node.args)))

    def spread(self, first: _Group, layout: Layout) -> None:
        pending = [(first, layout)]
        for group, layout in pending:
            if group.layout is None and all(map(int.__le__, group.sizes, layout.shape)):
                group.layout = layout
                pending += [(self.groups[node], found) for node, how in group.followers if (found := how(layout))]

    # Choices

    def choose_for_products(self, products: list[Node]) -> None:
        results = {self.groups.get(node) for node in products} - {None}
        is_chained = any(self.groups.get(node.args[0]) in results for node in products)
        for node in products:
            a, b, _, *scales = node.args
            operands = Operands(node.attrs.get("formats", (a.dtype, b.dtype)), bool(scales))
            depth = a.sizes[1] if a.dtype == operands.types[0] else a.sizes[1] * 8 // PACKED_WIDTHS[operands.types[0]]
            sizes = node.sizes[0], node.sizes[1], depth
            scheme = group_scheme(sizes, operands, self.threads, self.target) or product_scheme(
                sizes,
                operands,
                self.threads,
                is_chained,
                (_fastest_loaded(a) == 0, _fastest_loaded(b) == 1),
                self.target,
            )
            self.schemes[node] = scheme
            if node in self.groups:
                self.spread(self.groups[node], scheme.d)
            fragments = (scheme.a, scheme.b) if isinstance(scheme, Scheme) else (scheme.a,)  # a group's b is shared
            for operand, layout, route in zip((a, b), fragments, self.context.config.operands or (), strict=False):
                if route == "registers" and operand in self.groups:
                    self.spread(self.groups[operand], layout)
            transposes = any(read.itemsize == a.dtype.itemsize > 1 for read in self.target.shared_reads)
            if isinstance(scheme, Scheme) and not transposes:
                run = max(_SUMMED_RUN_BYTES // a.dtype.itemsize, 1)
                self.mark_summed(a, 1, min(run, scheme.a.run(1)))
                self.mark_summed(b, 0, min(run, scheme.b.run(0)))
            elif a.dtype.itemsize == 1:
                self.mark_summed(a, 1, _SUMMED_RUN_BYTES)
                self.mark_summed(b, 0, _SUMMED_RUN_BYTES)

    def beside_sources(self, group: _Group) -> Layout | None:
        """A small tile that gathers several results for each row can lie in the threads that all hold those."""
        views = [x for x in group.members if x.op is ops.VIEW and self[x.args[0]] and axis_map(x) is not None]
        if len(views) < _SEVERAL or prod(group.sizes) > self.threads:
            return None
        axes, source = axis_map(views[0]) or [], self[views[0].args[0]]
        new = [axis for axis, size in enumerate(group.sizes) if size > 1 and axis not in axes]
        if source is None or len(new) != 1:
            return None
        rows = source.with_axes([axes.index(n) if n in axes else None for n in range(len(group.sizes))])
        (first, *others), size = rows.threads, next_power_of_two(group.sizes[new[0]])
        if first.axis is not None or first.size % size:
            return None
        return Layout.of(rows.rank, rows.slots, [Digit(new[0], size, 1), Digit(None, first.size // size), *others])

    def mark_summed(self, operand: Node, axis: int, run: int) -> None:
        pending, seen = [(operand, axis)], {operand}
        for node, axis in pending:
            if node in self.groups:
                self.groups[node].summed = axis, run
            if node.op is ops.VIEW and axis in (axes := axis_map(node) or ()):
                pending.append((node.args[0], axes.index(axis)))
            elif node.op.arity:
                pending += [(arg, axis) for arg in node.args if arg not in seen]
                seen.update(node.args)

    def is_staged(self, access: Node, padded: Sequence[int]) -> bool:
        """Whether an access does better as aligned vectors to or from shared memory."""
        itemsize = access.attrs["buffer"].dtype.itemsize
        # One row moves well as it is if it is of words, or is so short that a barrier would cost more.
        is_slow_row = itemsize < 4 and VECTOR_BYTES * self.threads < prod(access.sizes) * itemsize
        return (
            (is_slow_row or sum(size > 1 for size in access.sizes) > 1)
            and not self.schemes
            and self.team.cluster == 1
            and self.threads % self.target.wave == 0
            and VECTOR_BYTES * self.threads <= prod(access.sizes) * itemsize
            and prod(padded) * itemsize <= self.target.shared_bytes // 4
            and self.indices.is_ragged_span(access)
            and self.context.may_spend()
        )

    def are_mostly_scalar_words(self, accesses: Sequence[Node], widths: Sequence[int]) -> bool:
        """As in a stencil with odd rows: one vector load would leave the lanes of a store far apart."""
        stores = [x for x in accesses if x.op is ops.STORE and x.attrs["buffer"].dtype.itemsize >= 4]
        return 2 * widths.count(1) > len(widths) > _SEVERAL and any(
            (axis := fastest_axis(x)) is not None and self.indices.widest(x, axis) == 1 for x in stores
        )

    def sliding_pair(self, accesses: Sequence[Node], axes: Sequence[int]) -> dict[int, int]:
        """A lane that has two adjacent places along a stencil's axis loads and converts their shared elements once."""
        sliding = ((load, axis) for axis in axes for load in accesses if self.indices.slides(load, axis))
        return next(({axis: 2} for load, axis in sliding if self.indices.is_multiple(load.shape[axis], 2)), {})

    def rows_in_odd_words(self, access: Node, axis: int) -> int:
        """How many staged rows fill an odd number of words. Lanes that far apart meet in no bank."""
        each = max(4 // access.attrs["buffer"].dtype.itemsize, 1)
        return next(n for n in (1, 2, 4) if n == each or self.indices.is_multiple(access.shape[axis], each // n))

    def dense_accesses(self, group: _Group) -> list[tuple[Node, Rate]]:
        """Those of packed forms of a group's tiles, which have at least one element for every few of the group's."""
        return [
            (access, rate)
            for node, axis, rate in group.denser
            for access in self.groups[node].members
            if access.op in ACCESSES and fastest_axis(access) == axis and rate.down <= _MOST_PACKED
        ]

    def streaming(
        self,
        sizes: tuple[int, ...],
        accesses: Sequence[Node],
        summed: tuple[int, int] | None = None,
        dense: Sequence[tuple[Node, Rate]] = (),
        longest: int = VECTOR_BYTES,
        reduced: Sequence[int] = (),
        scanned: int | None = None,
    ) -> Layout:
        """Lanes side by side in memory, each with the widest vector that the accesses allow.

        Where it can, a row stays within a wave, and an axis that is reduced within a lane."""
        votes: Counter[int | None] = Counter()
        direct = [access for access in accesses if not self.is_staged(access, sizes)]
        for access in (*(direct or accesses), *(access for access, _ in dense)):
            votes[fastest_axis(access)] += 2 + (access.op is ops.STORE)
        del votes[None]
        # Where every operand is broadcast, a lane that has all of a tiny axis shares its work along that axis.
        least = 1 if accesses or dense else _TINY
        order = sorted(range(len(sizes)), key=lambda n: (sizes[n] > least, votes[n], n not in reduced, n), reverse=True)
        fastest, share = order[0], 1 << max(prod(sizes) // self.threads, 1).bit_length() - 1
        is_byte_operand = bool(self.schemes and _are_byte_loads(accesses))
        share = max(share, _LEAST_OPERAND_RUN * is_byte_operand)
        widths = [self.indices.widest(x, fastest, min(share, longest)) for x in accesses if fastest_axis(x) == fastest]
        run = max(widths, default=1)
        if not self.schemes and self.are_mostly_scalar_words(accesses, widths):
            run = 1
        for access, (up, down) in dense:
            if fastest_axis(access) == fastest:
                # Packed bytes move as words at least; and as vectors, if nothing wider wants lanes side by side.
                groups = min(VECTOR_BYTES if not widths else 4, max(share // down, 1))
                run = max(run, down * (groups if self.indices.widest(access, fastest, groups * up) > 1 else 1))
        if scanned == fastest:  # each run takes its own shuffles, and each of those two combinations
            run = max(run, min(share, _SCANNED_RUN, next_power_of_two(sizes[fastest])))
        is_atomic = any(x.op is ops.ATOMIC and fastest_axis(x) == fastest for x in accesses)  # they have no vectors
        runs = {fastest: 1 if is_atomic else run}
        if 1 < run < share and not self.schemes:
            runs |= self.sliding_pair(accesses, order[1:])
        if not accesses and not dense and not self.schemes and len(set(reduced)) == 1 and len(sizes) == 2:
            # A square block of pairs in each lane needs the fewest operands, and a few lanes reduce by shuffles alone.
            lanes = next_power_of_two(sizes[reduced[0]]) >> share.bit_length() // 2
            if 1 < lanes <= _SHUFFLED_LANES:
                return blocked(sizes, self.threads, (reduced[0], 1 - reduced[0]), {}, lanes, lanes)
        if len(order) > 1 and sizes[order[1]] > 1 and accesses and not direct and not dense:
            together = self.rows_in_odd_words(accesses[0], fastest)
            return by_rows(sizes, self.threads, fastest, order[1], together, self.target.read_phases[4].banks)
        if summed and summed[0] != fastest and expr.highest(sizes[summed[0]]) % summed[1] == 0:
            runs[summed[0]] = min(summed[1], next_power_of_two(prod(sizes) // self.threads) // run) or 1
            return in_pairs(blocked(sizes, self.threads, order, runs))
        if is_byte_operand:  # a load costs the cache as much for part of a line as for all of it
            return blocked(sizes, self.threads, order, runs, segment=LINE_BYTES)
        if not self.schemes and reduced.count(fastest) >= _MANY_REDUCTIONS:  # whose shuffles cost more than accesses
            lanes = max(self.threads * sizes[fastest] // prod(sizes), LINE_BYTES // VECTOR_BYTES)
            return blocked(sizes, self.threads, order, runs, lanes)
        rows_fill_waves = not self.schemes and prod(sizes) // sizes[fastest] * self.target.wave >= self.threads
        return blocked(sizes, self.threads, order, runs, self.target.wave if rows_fill_waves else None)


def kept_axes(reduction: Node) -> list[int]:
    return [axis for axis in range(len(reduction.args[0].shape)) if axis not in reduction.attrs["axes"]]


def _reduced_axes(group: _Group) -> list[int]:
    """Reducing what a loop has accumulated happens too seldom to matter."""
    reductions = [x for x in group.members if x.op is ops.REDUCE and x.args[0].op is not ops.PARAMETER]
    return [axis for node in reductions for axis in node.attrs["axes"]]


def _costly_scan_axis(group: _Group) -> int | None:
    scans = [node for node in group.members if node.op is ops.SCAN]
    costly = (node for node in scans if any(x.op.arity and x.op not in _CHEAP for x in node.regions[0].body))
    return next((node.attrs["axis"] for node in costly), None)


def _operand(node: Node) -> Node:
    """A reduction or a scan stands for the tiles that it takes."""
    return node.args[0] if node.op is ops.REDUCE or node.op is ops.SCAN else node


def _are_byte_loads(accesses: Sequence[Node]) -> bool:
    return all(access.op is ops.LOAD and access.dtype.itemsize == 1 for access in accesses)


def _precedence(group: _Group) -> tuple[int, int]:
    ranks = {ops.LOAD: 2, ops.ATOMIC: 1, ops.STORE: 1}
    return prod(group.sizes), max(bool(group.denser), *(ranks.get(node.op, 0) for node in group.members))
