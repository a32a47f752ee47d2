"""A model of the time of a grid with a sum loop, which chooses a product's tile and how workgroups share its trips.

It runs on the host at compile time, and again in guards, so it takes plain numbers. Times are in cycles."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

_SIDES = (16, 32, 48, 64, 96, 128, 160, 192, 224, 256)
TILES = tuple((rows, columns) for rows in _SIDES for columns in _SIDES)

# Plans: 0 leaves every tile whole. EVEN gives each compute unit an equal share of the last round's trips. The others cut
# that round's tiles into equal parts, for up to this many quarters of a workgroup on each compute unit.
EVEN, QUARTERS = 1, {2: 1, 3: 4, 4: 8}
SHORTEST_PART = 2  # trips

_RELATIVE_RATES = {1: 2.0, 2: 1.0, 4: 0.125, 8: 0.125}  # of multiplying, by the operands' item size
_TRIP_BYTES, _SHORTEST_ROW_BYTES, _LONGEST_ROW_BYTES = 32 << 10, 128, 512
_PER_TRIP = 100
_LATENCY = 1000
_LAUNCH = 4000
_SKEW = 1.05  # workgroups at different depths share less of the cache


class Trip(NamedTuple):
    multiplying: int  # cycles
    loaded: int  # bytes
    summed: int  # bytes that it carries


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


def multiplying_cycles(multiply_adds: int, itemsize: int, rate: int) -> int:
    return int(multiply_adds / (rate * _RELATIVE_RATES[itemsize]))


def depth_of(rows: int, columns: int, itemsize: int) -> int:
    """A tile's length along k: whole cache lines, and enough of them to keep memory busy."""
    row_bytes = 1 << max(_TRIP_BYTES // (rows + columns), 1).bit_length() - 1
    return min(max(row_bytes, _SHORTEST_ROW_BYTES), _LONGEST_ROW_BYTES) // itemsize


def _times(
    tiles: int,
    trips: int,
    trip: Trip,
    is_separable: int,
    units: int,
    load_rate: int,
    memory_rate: int,
    least: float = 0,
) -> dict[int, float]:
    each = max(trip.multiplying, trip.loaded / load_rate) + _PER_TRIP
    storing = trip.summed * units / memory_rate

    def rounds(count: int, length: float, ending: float) -> float:
        return max(count * (length * each + ending), length * _LATENCY * (count > 0))

    times = {0: max(rounds(_cdiv(tiles, units), trips, storing / 2), least) + 2 * _LATENCY}
    whole, rest = rounds(tiles // units, trips, storing / 2), tiles % units

    def shared(making: float, partials: int) -> float:
        traffic = partials * trip.summed / memory_rate
        adding = traffic + rest * trip.summed / 2 / memory_rate
        adding = adding if is_separable else max(adding, partials / rest * max(trip.summed / load_rate, _LATENCY))
        return max(whole + making, least) + traffic + adding + 4 * _LATENCY + _LAUNCH

    if rest:
        times[EVEN] = shared(rounds(1, _cdiv(rest * trips, units), 2 * _LATENCY) * _SKEW, units + rest)
        for plan, quarters in QUARTERS.items():
            if (parts := min(units * quarters // 4 // rest, trips // SHORTEST_PART)) > 1:
                times[plan] = shared(rounds(_cdiv(rest * parts, units), _cdiv(trips, parts), 0), rest * parts)
    return times


@lru_cache(maxsize=1024)
def best_sharing(tiles: int, trips: int, multiplying: int, loaded: int, summed: int, *chip: int) -> int:
    """The fastest plan. `chip` is whether a tile's sums can be added up in pieces, the compute units, and two rates."""
    times = _times(tiles, trips, Trip(multiplying, loaded, summed), *chip)
    return min(times, key=times.__getitem__)


@lru_cache(maxsize=1024)
def best_product_tile(
    m: int, n: int, k: int, batches: int, itemsize: int, largest: int, may_share: int, units: int, *rates: int
) -> int:
    """The fastest tile's place in TILES. `largest` bounds its area."""
    costs = {}
    least = batches * (m + n) * k * itemsize / rates[2]
    for place, (rows, columns) in enumerate(TILES):
        if rows * columns <= largest:
            tiles, depth = max(batches * _cdiv(m, rows) * _cdiv(n, columns), 1), depth_of(rows, columns, itemsize)
            cycles = multiplying_cycles(rows * columns * depth, itemsize, rates[0])
            trip = Trip(cycles, (rows + columns) * depth * itemsize, rows * columns * max(itemsize, 4))
            times = _times(tiles, max(_cdiv(k, depth), 1), trip, 1, units, *rates[1:], least)
            costs[place] = min(times.values()) if may_share else times[0]
    return min(costs, key=costs.__getitem__)
