"""Which trips each workgroup makes. Trips are numbered through all tiles, tile by tile.

Everything here takes plain numbers as well as expressions."""

from __future__ import annotations

from typing import NamedTuple

from rocroller.ir import expr
from rocroller.ir.expr import Index
from rocroller.ir.loop_costs import EVEN, QUARTERS, SHORTEST_PART
from rocroller.passes.grids import by_chiplet


class Shares(NamedTuple):
    """The first `streamed` tiles' trips are shared evenly among `sharers` workgroups, none of which is left idle.
    Every other tile has a workgroup of its own."""

    tiles: Index
    trips: Index  # of each tile; at least 1
    streamed: Index
    sharers: Index
    streams_first: bool = False  # the sharers are launched before the others
    parts: Index | None = None  # of each streamed tile, where no sharer works on two

    @staticmethod
    def of_form(form: str, tiles: Index, trips: Index, workgroups: int) -> Shares:
        """As the option `stream_k` asks. The two-tile forms stream between one and two tiles for each sharer."""
        streamed = tiles if form == "standard" else expr.minimum(tiles, tiles % workgroups + workgroups)
        return Shares(tiles, trips, streamed, expr.minimum(workgroups, streamed * trips), form != "two_tile_dp_first")

    @staticmethod
    def of_plan(plan: int, tiles: Index, trips: Index, streamed: Index, units: int) -> Shares:
        """As the cost model chose."""
        if plan == EVEN:
            return Shares(tiles, trips, streamed, expr.minimum(units, streamed * trips))
        most = units * QUARTERS[plan] // 4 // expr.maximum(streamed, 1)
        parts = expr.maximum(expr.minimum(most, trips // SHORTEST_PART), 1)
        return Shares(tiles, trips, streamed, streamed * parts, parts=parts)

    @property
    def workgroups(self) -> Index:
        return self.sharers + self.tiles - self.streamed

    def sharer(self, workgroup: Index, chiplets: int = 1) -> Index:
        """Its number among the sharers. That of any other workgroup is `sharers` or more."""
        number = workgroup if self.streams_first else self._after_the_others(workgroup)
        if self.parts is None or chiplets > 1:
            return number
        # Neighbours share a cache, so they take the same part of neighbouring tiles, which load the same rows.
        tiles = expr.maximum(self.streamed, 1)
        mixed = number % tiles * self.parts + number // tiles
        return mixed if self.tiles == self.streamed else expr.select(expr.less(number, self.sharers), mixed, number)

    def _after_the_others(self, workgroup: Index) -> Index:
        others = expr.maximum(self.tiles - self.streamed, 0)
        number = expr.select(expr.less(workgroup, others), workgroup + self.sharers, workgroup - others)
        return expr.maximum(number, 0)

    def span(self, sharer: Index, chiplets: int = 1) -> tuple[Index, Index]:
        """A workgroup's first trip, and the one after its last."""
        others = expr.maximum(self.tiles - self.streamed, 0)
        own = self.streamed + by_chiplet(expr.maximum(sharer - self.sharers, 0), others, chiplets)
        is_sharer = 1 if self.tiles == self.streamed else expr.less(sharer, self.sharers)
        first, end = (expr.select(is_sharer, self._boundary(sharer + n), (own + n) * self.trips) for n in (0, 1))
        return first, end

    def _boundary(self, sharer: Index) -> Index:
        if self.parts is not None:
            return sharer * self.trips // self.parts
        return sharer * self._streamed_trips // expr.maximum(self.sharers, 1)

    def owners(self, tile: Index) -> tuple[Index, Index]:
        """The first sharer that works on a streamed tile, and how many do."""
        if self.parts is not None:
            return tile * self.parts, self.parts
        ends = tile * self.trips + 1, (tile + 1) * self.trips
        first, last = (expr.maximum(end * self.sharers - 1, 0) // self._streamed_trips for end in ends)
        return first, last - first + 1

    @property
    def _streamed_trips(self) -> Index:
        return expr.maximum(self.streamed * self.trips, 1)

    @property
    def slots(self) -> Index:
        return self.sharers * (2 if self.parts is None else 1)

    def slot(self, sharer: Index, tile: Index) -> Index:
        """Where a sharer leaves its sums for a tile that was cut. A tile's slots are adjacent."""
        return sharer + (self.owners(tile)[0] if self.parts is None else 0)
