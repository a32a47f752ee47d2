"""A profile as one HTML page that loads nothing else."""

from __future__ import annotations

import linecache
from collections.abc import Iterator, Mapping
from html import escape
from importlib.resources import files
from itertools import groupby

import numpy as np

from rocroller.amdgpu.assembly import printable
from rocroller.amdgpu.isa.rows import Unit
from rocroller.amdgpu.machine import Instruction, Label
from rocroller.amdgpu.printer import instruction_text
from rocroller.amdgpu.timing.compute_unit import CAUSES
from rocroller.amdgpu.timing.launch import KernelProfile, Timeline
from rocroller.amdgpu.timing.lds import BankMap
from rocroller.emulator.profiling.figures import CAVEAT, figures, line_name, notes, place_of, ranked, title
from rocroller.ir.errors import Line

# What a wave can be doing. Issuing has strong colours, and a stall has a pale shade of what it waits for.
_ISSUING = {
    "MFMA": ("#1d4ed8", (Unit.MATRIX,)),
    "vector": ("#15803d", (Unit.VALU,)),
    "LDS": ("#c2410c", (Unit.LDS,)),
    "memory": ("#7e22ce", (Unit.VMEM,)),
    "scalar and control": ("#475569", (Unit.SALU, Unit.SMEM, Unit.BRANCH, Unit.CONTROL)),
}
_STALL_COLOURS = ("#a5c4fb", "#a7e8bd", "#cbd5e1", "#fb9f5b", "#fed7aa", "#c795f5", "#e9d5ff", "#fbcfe8", "#f6e27a")
_STATES = {name: colour for name, (colour, _) in _ISSUING.items()} | dict(zip(CAUSES, _STALL_COLOURS, strict=True))
_STATE_OF_UNIT = {unit: n for n, (_, units) in enumerate(_ISSUING.values()) for unit in units}
_COLUMNS, _ROW_HEIGHT, _MOST_WAVES, _TRIPS_SHOWN = 1000, 14, 16, 2
_MOST_BANK_MAPS = 6
_CONTEXT_LINES = 2


def page(launches: Mapping[KernelProfile, int]) -> str:
    sections = "".join("".join(_section(launch, times)) for launch, times in launches.items())
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    colours = "".join(f".s{n}{{fill:{colour};background:{colour}}}" for n, colour in enumerate(_STATES.values()))
    content = f"{sections or '<p>Nothing is launched.</p>'}<footer>{CAVEAT}</footer>"
    return template.replace("/* colours */", colours).replace("<!-- content -->", content)


def _section(launch: KernelProfile, times: int) -> Iterator[str]:
    yield f"<section><h1>{escape(title(launch, times))}</h1><dl>"
    yield from (f"<div><dt>{name}</dt><dd>{escape(value)}</dd></div>" for name, value in figures(launch).items())
    yield "</dl>"
    yield from (f"<p class=caution>{note}</p>" for note in notes(launch))
    yield "<div class=pair>"
    yield from _bars("Busy, of the launch", launch.utilization)
    yield from _bars("Stalled, of the waves' time", launch.stalls)
    yield "</div>"
    yield from _timelines(launch)
    yield from _listing(launch)
    yield from _bank_maps(launch)
    yield "</section>"


def _bars(heading: str, shares: Mapping[str, float]) -> Iterator[str]:
    yield f"<div><h2>{heading}</h2><table class=bars>"
    for name, share in ranked(shares):
        colour = f"s{list(_STATES).index(name)}" if name in CAUSES else "busy"
        yield f'<tr><td>{name}<td class=n>{share:.0%}<td class=bar><i class={colour} style="width:{share:.1%}"></i>'
    yield "</table></div>"


def _timelines(launch: KernelProfile) -> Iterator[str]:
    first_round = [line for line in launch.timelines if line.workgroup < launch.occupancy.workgroups]
    lines = sorted(first_round[:_MOST_WAVES], key=lambda line: line.simd)
    states = {each.instruction.address: _STATE_OF_UNIT[each.instruction.row.unit] for each in launch.instructions}
    legend = [f"<span><i class=s{n}></i>{name}</span>" for n, name in enumerate(_STATES)]
    yield "<h2>Waves of one compute unit</h2>"
    yield f"<p class=legend><b>Running</b>{''.join(legend[: len(_ISSUING)])}"
    yield f"<p class=legend><b>Stalled</b>{''.join(legend[len(_ISSUING) :])}"
    trips = lines[0].starts[lines[0].addresses == (launch.hot_loop or [-1])[0]]
    if len(trips) > 2 * _TRIPS_SHOWN:
        start, end = trips[len(trips) // 2], trips[len(trips) // 2 + _TRIPS_SHOWN]
        yield from _timeline(f"{_TRIPS_SHOWN} trips of the hot loop", lines, states, int(start), int(end))
    end = max(int(line.starts[-1] + line.issue[-1]) for line in lines)
    yield from _timeline("The first workgroups, from start to end", lines, states, 0, end)


def _main_states(line: Timeline, issuing: Mapping[int, int], start: int, end: int) -> list[int]:
    """For each column, the state that takes most of its time, or -1 where the wave does not exist.

    A wave that waits while its own MFMA runs is shown as running that."""
    borders = np.stack([line.starts - line.stalls, line.starts], axis=1).ravel()
    borders = np.append(borders, line.starts[-1] + line.issue[-1])
    own_mfma_ends = np.append(0, np.maximum.accumulate((line.starts + line.matrix) * (line.matrix > 0))[:-1])
    stalled = np.where(own_mfma_ends >= line.starts, _STATE_OF_UNIT[Unit.MATRIX], line.causes + len(_ISSUING))
    states = np.stack([stalled, [issuing[address] for address in line.addresses.tolist()]], axis=1).ravel()
    columns = np.linspace(start, end, _COLUMNS + 1)
    totals = (np.append(0, np.cumsum(np.diff(borders) * (states == n))) for n in range(len(_STATES)))
    spent = np.diff([np.interp(columns, borders, total) for total in totals])
    return [int(state) for state in np.where(spent.any(axis=0), spent.argmax(axis=0), -1)]


def _timeline(caption: str, lines: list[Timeline], issuing: Mapping[int, int], start: int, end: int) -> Iterator[str]:
    names = list(_STATES)
    yield f"<figure class=timeline><figcaption>{caption}: cycles {start:,} to {end:,}</figcaption>"
    for line in lines:
        yield f"<div><span>SIMD {line.simd}, wave {line.wave} of group {line.workgroup}</span>"
        yield f'<svg viewBox="0 0 {_COLUMNS} 1" preserveAspectRatio="none" height="{_ROW_HEIGHT}">'
        x = 0
        for state, run in groupby(_main_states(line, issuing, start, end)):
            width = len(list(run))
            if state >= 0:
                yield f'<rect x="{x}" width="{width}" height="1" class="s{state}"><title>{names[state]}</title></rect>'
            x += width
        yield "</svg></div>"
    yield "</figure>"


def _heat(cycles: float, most: float) -> str:
    return f'<td class="n heat" style="--heat:{cycles / most:.0%}">{cycles:,.0f}' if cycles >= 0.5 else "<td>"


def _source(by_line: Mapping[Line, float], keys: Mapping[Line | None, int]) -> Iterator[str]:
    nearby = range(-_CONTEXT_LINES, _CONTEXT_LINES + 1)
    shown = sorted({Line(line.file, line.number + n) for line in by_line for n in nearby if line.number + n > 0})
    yield "<div class=scroll><table class=source><thead><tr><th class=n>Cycles<th class=n>Line<th>Python<tbody>"
    previous = None
    for line in shown:
        if previous is None or line != (previous.file, previous.number + 1):
            yield f"<tr class=label><td colspan=3>{escape(line_name(line))}"
        previous = line
        key = f' data-line="{keys[line]}"' if line in keys else ""
        cycles = _heat(by_line.get(line, 0), max(by_line.values()))
        yield f"<tr{key}>{cycles}<td class=n>{line.number}<td><code>{escape(_indented(line))}</code>"
    yield "</table></div>"


def _indented(line: Line) -> str:
    """A code object can name any file, and pages get shared, so only Python files and notebook cells are quoted."""
    if not line.file.endswith((".py", ">")):
        return ""
    return printable(linecache.getline(line.file, line.number).rstrip().expandtabs(4))


def _listing(launch: KernelProfile) -> Iterator[str]:
    by_line: dict[Line, float] = {}
    for each in launch.instructions:
        if line := each.instruction.line:
            by_line[line] = by_line.get(line, 0) + each.issue + each.stalls
    keys: dict[Line | None, int] = {line: n for n, line in enumerate(by_line)}
    yield "<h2>Code</h2><p class=note>Figures are the mean over the simulated waves. A blue edge marks the hot loop."
    yield " Click a line to find its counterpart.</p><div class='code pair'>" if by_line else "</p><div class=code>"
    if by_line:
        yield from _source(by_line, keys)
    yield "<div class=scroll><table class=assembly><thead><tr><th class=n>Cycles<th class=n>Runs<th>Mostly"
    yield "<th class=n>Line" * bool(by_line) + "<th class=n>Address<th>Instruction<tbody>"
    profiles, most = iter(launch.instructions), max(each.issue + each.stalls for each in launch.instructions)
    head, latch = launch.hot_loop or (0, -1)
    for item in launch.code:
        if isinstance(item, Label):
            yield f"<tr class=label><td colspan=6>{item}:"
            continue
        each = next(profiles)
        marks = " class=hot" * (head <= item.address <= latch) + (
            f' data-line="{keys[item.line]}"' if item.line else ""
        )
        yield f"<tr{marks}>{_heat(each.issue + each.stalls, most)}<td class=n>{each.executions:.4g}"
        yield f"<td class=cause>{each.cause if each.stalls > each.issue else ''}"
        yield f"<td class=n>{item.line.number if item.line else ''}" * bool(by_line)
        conflicts = f" <b class=conflict>{each.conflicts:,.0f} cycles of conflicts</b>" * bool(each.conflicts)
        yield f"<td class='n cause'>{item.address:x}"
        yield f"<td><code>{escape(instruction_text(item, launch.processor))}</code>{conflicts}"
    yield "</table></div></div>"


def _bank_maps(launch: KernelProfile) -> Iterator[str]:
    """One map for each kind of instruction and cost, the most harmful first, then the most frequent."""
    examples: dict[tuple[str, int], tuple[Instruction, BankMap]] = {}
    for each in sorted(launch.instructions, key=lambda each: (-each.conflicts, -each.executions)):
        if banks := launch.bank_maps.get(each.instruction.address):
            examples.setdefault((each.instruction.row.name, banks.cycles), (each.instruction, banks))
    if examples:
        yield "<h2>LDS banks</h2><p class=note>A row is one phase of an access and a column is one bank."
        yield " A cell counts the different dwords asked for, and a phase takes as many cycles as its largest."
        yield " Point at a cell for its lanes.</p>"
    for instruction, banks in list(examples.values())[:_MOST_BANK_MAPS]:
        why = " because it is misaligned" if banks.misaligned else ""
        verdict = f"<b class=conflict>{banks.conflicts} lost{why}</b>" if banks.conflicts else "no conflict"
        yield f"<figure class=map><figcaption><code>{escape(instruction_text(instruction, launch.processor))}</code>"
        yield f" at {escape(place_of(instruction))}: "
        yield f"{banks.cycles} cycles, {verdict}</figcaption><table class=banks><tr>"
        yield from (f"<th>{bank if bank % 4 == 0 else ''}" for bank in range(banks.requests.shape[1]))
        for requests, lanes, banks_of_lanes in zip(banks.requests, banks.lanes, banks.banks, strict=True):
            yield "<tr>"
            for bank, count in enumerate(requests.tolist()):
                asking = ", ".join(map(str, lanes[banks_of_lanes == bank]))
                yield f'<td class=b{min(count, 3)} title="lanes {asking}">{count}' if count else "<td>"
        yield "</table></figure>"
