"""A model of the time of a grid with a sum loop. It chooses a product's tile, and how workgroups share the trips.

It runs on the host at compile time, and again in guards, so it takes plain numbers. Times are in cycles, and the
constants are fitted to the AMD cycle model."""

from __future__ import annotations

from functools import lru_cache
from math import gcd, inf
from typing import NamedTuple

_SIDES = (256, 224, 192, 160, 128, 96, 64, 48, 32, 16)
_COMMON_TILES = ((256, 256), (128, 256), (128, 128), (64, 64), (16, 64), (64, 16), (16, 16))


def _suits_waves(rows: int, columns: int) -> bool:
    """Whether a workgroup's waves can have equal parts of it."""
    return gcd(rows // 16, 4) * gcd(columns // 16, 4) >= (8 if rows * columns >= 128 * 160 else 4)


TILES = tuple(dict.fromkeys([*_COMMON_TILES, *((m, n) for m in _SIDES for n in _SIDES if _suits_waves(m, n))]))

# Plans of sharing. 0 leaves every tile whole. EVEN gives each compute unit an equal share of the last round's trips.
# The others cut that round's tiles into equal parts, for up to so many quarters of a workgroup on each compute unit.
EVEN, QUARTERS = 1, {2: 1, 3: 4}
SHORTEST_PART = 2  # trips

_RELATIVE_RATES = {1: 2.0, 2: 1.0, 4: 0.125, 8: 0.125}  # of multiplying, by the operands' item size
_TRIP_BYTES, _SHORTEST_ROW_BYTES, _LONGEST_ROW_BYTES = 32 << 10, 128, 256
_PER_TRIP, _LATENCY, _LAUNCH = 110, 1000, 2000
_LOADS_TAKE, _MOST_AHEAD = 1750, 3
_UNHIDDEN = 0.02  # of a trip's loading
_SKEW = 1.12  # workgroups at different depths share less of the cache
_UNCOMMON_FACTOR, _UNCOMMON_CYCLES = 1.015, 1000  # another tile means another compile, so it must win clearly


class Trip(NamedTuple):
    multiplying: int  # cycles
    loaded: int  # bytes
    summed: int  # bytes that it carries


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


def multiplying_cycles(multiply_adds: int, itemsize: int, rate: int) -> int:
    return int(multiply_adds / (rate * _RELATIVE_RATES[itemsize]))


def trips_ahead(trip: Trip, load_rate: int) -> int:
    """How many trips before their use a lone workgroup must start its loads."""
    return min(_cdiv(_LOADS_TAKE, max(trip.multiplying, trip.loaded // load_rate, 1)), _MOST_AHEAD)


def depth_of(rows: int, columns: int, itemsize: int) -> int:
    """A tile's length along k: whole cache lines, and enough of them to keep memory busy."""
    is_small = (rows + columns) * _LONGEST_ROW_BYTES <= _TRIP_BYTES
    return (_LONGEST_ROW_BYTES if is_small else _SHORTEST_ROW_BYTES) // itemsize


def _trip_time(trip: Trip, load_rate: int) -> float:
    loading = trip.loaded / load_rate
    return max(trip.multiplying + _UNHIDDEN * loading, loading) + _PER_TRIP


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
    """By plan. `least` is what memory takes to deliver the operands."""
    each, (rounds, rest) = _trip_time(trip, load_rate), divmod(tiles, units)
    lone, moving = max(each, _LOADS_TAKE / _MOST_AHEAD), trip.summed / memory_rate
    each = max(each, _LOADS_TAKE / 2)  # several to a compute unit load only a trip ahead, and two may be all that fit
    ends = 3 * _LATENCY + max(trip.summed / 2 / load_rate, moving / 2 * min(tiles, units))  # of a tile
    hidden = ends * (trip.loaded <= _TRIP_BYTES)  # where two workgroups fit on a compute unit
    whole = rounds * (trips * each + ends - hidden)
    last = (rest > 0) * (trips * (each if rounds else lone) + ends - hidden)
    times = {0: max(whole + last, least + (0 if rounds else ends - hidden)) + hidden}

    def shared(making: float, partials: int) -> float:
        adding = (partials + rest / 2) * moving
        if not is_separable:
            adding = max(adding, partials / rest * max(trip.summed / load_rate, _LATENCY))
        return max(whole + making, least) + partials * moving + adding + 5 * _LATENCY + _LAUNCH

    if rest:
        times[EVEN] = shared(_cdiv(rest * trips, units) * lone * _SKEW + 3 * _LATENCY, units + rest)
        for plan, quarters in QUARTERS.items():
            if (parts := min(units * quarters // 4 // rest, trips // SHORTEST_PART)) > 1:
                times[plan] = shared(_cdiv(trips, parts) * lone, rest * parts)
    return times


@lru_cache(maxsize=1024)
def best_sharing(tiles: int, trips: int, multiplying: int, loaded: int, summed: int, *chip: int) -> int:
    """The fastest plan. `chip` is whether a tile's sums can be added up in pieces, the compute units, and two rates."""
    times = _times(tiles, trips, Trip(multiplying, loaded, summed), *chip)
    return min(times, key=times.__getitem__)


def product_times(
    m: int, n: int, k: int, batches: int, itemsize: int, largest: int, step: int, may_share: int, *chip: int
) -> dict[int, float]:
    """By place in TILES, for those within sight of the fastest.

    `largest` bounds a tile's area, and a side that repeats is a multiple of `step`."""
    units, multiply_rate, load_rate, memory_rate = chip
    found, fastest, least = {}, inf, batches * (m + n) * k * itemsize / memory_rate
    for place, (rows, columns) in enumerate(TILES):
        if (
            rows * columns > largest
            or (rows % step and not m <= rows < step)
            or (columns % step and not n <= columns < step)
        ):
            continue
        tiles, depth = max(batches * _cdiv(m, rows) * _cdiv(n, columns), 1), depth_of(rows, columns, itemsize)
        trips, cycles = max(_cdiv(k, depth), 1), multiplying_cycles(rows * columns * depth, itemsize, multiply_rate)
        trip = Trip(cycles, (rows + columns) * depth * itemsize, rows * columns * max(itemsize, 4))
        if (work := tiles * trips * _trip_time(trip, load_rate) / units) < fastest:
            times = _times(tiles, trips, trip, 1, units, load_rate, memory_rate, least)
            time = (min(times.values()) if may_share else times[0]) + work / 16  # for when memory bounds all
            found[place] = time if place < len(_COMMON_TILES) else time * _UNCOMMON_FACTOR + _UNCOMMON_CYCLES
            fastest = min(fastest, found[place])
    return found


@lru_cache(maxsize=1024)
def best_product_tile(*problem: int) -> int:
    times = product_times(*problem)
    return min(times, key=times.__getitem__)
