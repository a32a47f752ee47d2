"""A model of the time of a grid with a sum loop. It chooses a product's tile, and how workgroups share the trips.

It runs on the host at compile time, and again in guards, so it takes plain numbers. Times are in cycles. The
constants are fitted to the AMD cycle model, and those for a copy engine to timings on an H100 and an H200."""

from __future__ import annotations

from functools import lru_cache
from math import gcd, inf
from typing import NamedTuple

_SIDES = (256, 224, 192, 160, 128, 96, 64, 48, 32, 16)
_COMMON_TILES = ((256, 256), (128, 256), (128, 128), (64, 64), (32, 32), (16, 64), (64, 16), (16, 16))


def _suits_waves(rows: int, columns: int) -> bool:
    """Whether a workgroup's waves can have equal parts of it."""
    return gcd(rows // 16, 4) * gcd(columns // 16, 4) >= (8 if rows * columns >= 128 * 160 else 4)


TILES = tuple(dict.fromkeys([*_COMMON_TILES, *((m, n) for m in _SIDES for n in _SIDES if _suits_waves(m, n))]))

# Plans of sharing. 0 leaves every tile whole. EVEN gives each compute unit an equal share of the last round's trips.
# The others cut that round's tiles into equal parts, for up to so many quarters of a workgroup on each compute unit.
EVEN, QUARTERS = 1, {2: 1, 3: 4}
SHORTEST_PART = 2  # trips

_RELATIVE_RATES = {1: 2.0, 2: 1.0, 4: 0.125, 8: 0.125}  # of multiplying, by the operands' item size
ROW_BYTES = (128, 256)  # of a tile along k: whole cache lines. The longer is for small tiles
TRIP_BYTES = 32 << 10  # loaded by a compute unit in each trip, to keep memory busy
_OTHER_REGISTER_BYTES = 64 << 10  # of a workgroup, beside its tiles
MANY_TRIPS = 8
_PER_TRIP, _LATENCY, _ENDS, _SECOND_KERNEL, _LAUNCH = 130, 1300, 3500, 3800, 2000
_PER_BYTE = 0.021  # of a tile's sums and of a trip's loads: addresses, zeros and conversions, once for each tile
_WRITING = 0.25  # the share of the time that memory takes over results, for which their workgroup stays
_UNHIDDEN = 0.04  # of a trip's loading
_WAITS_SHARPNESS, _MEMORY_SHARPNESS = 4, 8
_LOADS_TAKE, _MOST_AHEAD = 1750, 3
_STRAIN = 1 / 16  # of its work and its loads, which breaks ties: real caches and clocks favour the lesser
_SKEW = 1.12  # workgroups at different depths share less of the cache
_UNCOMMON_FACTOR, _UNCOMMON_CYCLES = 1.015, 200  # another tile means another compile, so it must win clearly

_ENGINE_ENDS, _ENGINE_RESTART, _ENGINE_SECOND_KERNEL, _ENGINE_PER_TILE = 4600, 4100, 1100, 250
_ENGINE_PER_BYTE, _ENGINE_SHORTEST_TRIP, _ENGINE_MEMORY_SHARPNESS = 0.028, 280, 3.6
_ENGINE_SPEEDUP = 1.45  # over the rate at which lanes load
_PAIR_MEETINGS, _POWER_BOUND = 1750, 300_000
_ENGINE_DEEP_BYTES = 48 << 10  # a larger trip leaves room for too few stages
_WIDE, _NARROWNESS = 128, 0.18  # with fewer columns, shared memory holds a group instruction back


class Trip(NamedTuple):
    multiplying: int  # cycles
    loaded: int  # bytes
    summed: int  # bytes that it carries
    spared: int = 0  # of the loaded bytes, by an engine that fetches once what two workgroups need


class Chip(NamedTuple):
    """What the model knows of a target."""

    units: int
    multiply_rate: int
    load_rate: int
    memory_rate: int
    shared_bytes: int
    register_bytes: int
    copies_directly: int
    has_engine: int  # that feeds this loop's group instructions

    def resident(self, trip: Trip) -> int:
        """The workgroups that fit on a compute unit."""
        stages, staged = (2, 0) if self.copies_directly else (1, trip.loaded)
        by_registers = self.register_bytes // (trip.summed + staged + _OTHER_REGISTER_BYTES)
        return max(min(self.shared_bytes // max(stages * trip.loaded, 1), by_registers), 1)


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


def multiplying_cycles(multiply_adds: int, itemsize: int, rate: int) -> int:
    return int(multiply_adds / (rate * _RELATIVE_RATES[itemsize]))


def trips_ahead(trip: Trip, load_rate: int) -> int:
    """How many trips before their use a lone workgroup must start its loads."""
    return min(_cdiv(_LOADS_TAKE, max(trip.multiplying, trip.loaded // load_rate, 1)), _MOST_AHEAD)


def _trip_time(trip: Trip, chip: Chip) -> float:
    loading = trip.loaded / chip.load_rate
    return max(trip.multiplying + _UNHIDDEN * loading, loading)


def _longer(a: float, b: float, sharpness: float) -> float:
    """Two limits that are nearly equal hold each other up."""
    return float((a**sharpness + b**sharpness) ** (1 / sharpness))


def _launch_time(workgroups: int, trips: int, trip: Trip, written: float, chip: Chip) -> float:
    """Workgroups that fit together fill each other's waits, until the compute unit is always busy."""
    share, resident, each = _cdiv(workgroups, chip.units), chip.resident(trip), _trip_time(trip, chip)
    is_alone = min(share, resident) == 1 or share * trip.loaded <= TRIP_BYTES
    ahead = _MOST_AHEAD if is_alone and (chip.copies_directly or trips >= MANY_TRIPS) else 1
    own = _PER_BYTE * (trip.summed + trip.loaded)
    writing = _WRITING * written * min(workgroups, chip.units) / chip.memory_rate
    lone = _ENDS + own + writing + each + (trips - 1) * max(each + _PER_TRIP, _LATENCY / ahead)
    waiting, working = _cdiv(share, resident) * lone, share * (own + trips * each) + _ENDS
    return max(waiting, working) if min(share, resident) == 1 else _longer(waiting, working, _WAITS_SHARPNESS)


def _times(tiles: int, trips: int, trip: Trip, is_separable: int, chip: Chip, least: float = 0) -> dict[int, float]:
    """By plan. `least` is what memory alone would take."""
    if chip.has_engine:
        return _engine_times(tiles, trips, trip, is_separable, chip, least)
    rest = tiles % chip.units
    times = {0: _longer(_launch_time(tiles, trips, trip, trip.summed / 2, chip), least, _MEMORY_SHARPNESS)}
    if not rest or times[0] < _ENDS + _SECOND_KERNEL + _LAUNCH + tiles * trips * _trip_time(trip, chip) / chip.units:
        return times
    whole = 0.0
    if tiles > rest:
        whole = _launch_time(tiles - rest, trips, trip, trip.summed / 2, chip) - _ENDS * (chip.resident(trip) > 1)

    def shared(partials: int, each_makes: int, first_segment: int = 0) -> float:
        making = first_segment + _launch_time(min(partials, chip.units), each_makes, trip, trip.summed, chip)
        adding = _adding_time(partials, rest, trip, is_separable, chip)
        return _longer(whole + making, least, _MEMORY_SHARPNESS) + adding + _SECOND_KERNEL + _LAUNCH

    times[EVEN] = shared(chip.units + rest, round(_cdiv(rest * trips, chip.units) * _SKEW), _ENDS)
    return times | {plan: shared(rest * parts, _cdiv(trips, parts)) for plan, parts in _cuts(rest, trips, chip)}


def _engine_times(tiles: int, trips: int, trip: Trip, is_separable: int, chip: Chip, least: float) -> dict[int, float]:
    """Workgroups stay for tile after tile, unless some share trips. EVEN never wins: its sharers load nothing alike."""
    (rounds, rest), own = divmod(tiles, chip.units), _ENGINE_PER_TILE + _ENGINE_PER_BYTE * trip.summed
    each = _engine_trip_time(trip, trip.loaded, chip)

    def launch(working: float) -> float:
        return _ENGINE_ENDS + _longer(working, least, _ENGINE_MEMORY_SHARPNESS)

    times = {
        0: launch(_cdiv(tiles, chip.units) * (own + trips * each) - max(_pairing_gain(tiles, trips, trip, chip), 0))
    }
    for plan, parts in _cuts(rest, trips, chip):
        making = launch(rounds * (_ENGINE_RESTART + own + trips * each) + own + _cdiv(trips, parts) * each)
        times[plan] = making + _ENGINE_SECOND_KERNEL + _adding_time(rest * parts, rest, trip, is_separable, chip)
    return times


def _engine_trip_time(trip: Trip, fetched: int, chip: Chip) -> float:
    return max(trip.multiplying, fetched / (_ENGINE_SPEEDUP * chip.load_rate), _ENGINE_SHORTEST_TRIP)


def _pairing_gain(tiles: int, trips: int, trip: Trip, chip: Chip) -> float:
    alone, paired = (_engine_trip_time(trip, trip.loaded - saved, chip) for saved in (0, trip.spared))
    return _cdiv(tiles, chip.units) * trips * (alone - paired) - _PAIR_MEETINGS


@lru_cache(maxsize=1024)
def pairing_pays(tiles: int, trips: int, multiplying: int, loaded: int, summed: int, spared: int, *numbers: int) -> int:
    """Whether two workgroups should share what both load: where loads hold them back, or the chip's power does."""
    trip, chip = Trip(multiplying, loaded, summed, spared), Chip(*numbers)
    is_long = tiles * trips * multiplying >= _POWER_BOUND * chip.units
    return int(is_long or _pairing_gain(tiles, trips, trip, chip) > 0)


def _cuts(tiles: int, trips: int, chip: Chip) -> list[tuple[int, int]]:
    """The plans that would cut each of so many tiles, and into how many parts."""
    most = {plan: chip.units * quarters // 4 // tiles if tiles else 0 for plan, quarters in QUARTERS.items()}
    return [(plan, parts) for plan in most if (parts := min(most[plan], trips // SHORTEST_PART)) > 1]


def _adding_time(partials: int, tiles: int, trip: Trip, is_separable: int, chip: Chip) -> float:
    moving = (partials + tiles / 2) * (trip.summed / chip.memory_rate)
    return moving if is_separable else max(moving, partials / tiles * max(trip.summed / chip.load_rate, _LATENCY))


@lru_cache(maxsize=1024)
def best_sharing(
    tiles: int, trips: int, multiplying: int, loaded: int, summed: int, spared: int, is_separable: int, *chip: int
) -> int:
    """The fastest plan. `is_separable` says whether a tile's sums can be added up in pieces."""
    times = _times(tiles, trips, Trip(multiplying, loaded, summed, spared), is_separable, Chip(*chip))
    return min(times, key=times.__getitem__)


def tile_at(place: int, itemsize: int) -> tuple[int, int, int]:
    return *TILES[place // len(ROW_BYTES)], ROW_BYTES[place % len(ROW_BYTES)] // itemsize


def deepest(rows: int, columns: int, itemsize: int, has_engine: int) -> int:
    """The most that a tile may measure along k."""
    is_small = (rows + columns) * ROW_BYTES[1] <= (_ENGINE_DEEP_BYTES if has_engine else TRIP_BYTES)
    return ROW_BYTES[is_small] // itemsize


def _is_halved(rows: int, step: int) -> bool:
    """Whether two groups of waves must share a tile's columns, since they cannot share its rows."""
    return rows > step and rows // step % 2 == 1


def _suits(rows: int, columns: int, m: int, n: int, step: int, column_step: int, chip: Chip) -> bool:
    """A side that repeats is a multiple of its step. An engine fetches no more rows than there are."""
    if rows % step and (chip.has_engine or not m <= rows < step):
        return False
    if columns < step:
        return n <= columns
    is_split = _is_halved(rows, step) or (rows == step == column_step and columns > 2 * step)
    return columns % (column_step * (1 + is_split)) == 0


def product_times(
    m: int, n: int, k: int, batches: int, itemsize: int, a_lines: int, b_lines: int,
    largest: int, step: int, column_step: int, may_share: int, *numbers: int,
) -> dict[int, float]:  # fmt: skip
    """By the place that `tile_at` takes, for the tiles within sight of the fastest.

    Each line's worth of an operand touches so many cache lines. `largest` bounds a tile's area."""
    chip, found, fastest = Chip(*numbers), {}, inf
    if batches > 1 and min(m, n) < step:  # many small products, of which several share a compute unit
        chip = chip._replace(has_engine=0)
    if n % 4:  # odd rows are stored well only by way of shared memory
        largest = min(largest, chip.shared_bytes // max(itemsize, 2))
    moved = batches * ((m + n) * k * itemsize + m * n * max(itemsize, 2))
    least = moved / chip.memory_rate + (0 if chip.has_engine else _ENDS)
    for place in range(len(TILES) * len(ROW_BYTES)):
        rows, columns, depth = tile_at(place, itemsize)
        loaded = (rows * a_lines + columns * b_lines) * depth * itemsize
        if (
            rows * columns > largest
            or depth > deepest(rows, columns, itemsize, chip.has_engine)
            or not _suits(rows, columns, m, n, step, column_step, chip)
        ):
            continue
        tiles, trips = max(batches * _cdiv(m, rows) * _cdiv(n, columns), 1), max(_cdiv(k, depth), 1)
        cycles = multiplying_cycles(rows * columns * depth, itemsize, chip.multiply_rate)
        if chip.has_engine:
            own = columns // 2 if _is_halved(rows, step) else columns
            cycles += int(cycles * _NARROWNESS * max(_WIDE / own - 1, 0))
        row = depth * itemsize
        spared = 0 if _cdiv(m, rows) % 2 else min(columns * b_lines * row // 2, loaded - (rows + columns) * row)
        trip = Trip(cycles, loaded, rows * columns * max(itemsize, 4), spared)
        each = cycles if chip.has_engine else _trip_time(trip, chip)
        working, loading = (tiles * trips * x / chip.units for x in (each, loaded / chip.load_rate))
        strain = _STRAIN * (working + loading)
        if _ENDS + _PER_BYTE * trip.summed + working + strain < fastest:
            times = _times(tiles, trips, trip, 1, chip, least)
            time = strain + (min(times.values()) if may_share else times[0])
            is_common = (rows, columns) in _COMMON_TILES
            found[place] = time if is_common else time * _UNCOMMON_FACTOR + _UNCOMMON_CYCLES
            fastest = min(fastest, found[place])
    return found


@lru_cache(maxsize=1024)
def best_product_tile(*problem: int) -> int:
    times = product_times(*problem)
    return min(times, key=times.__getitem__)
