"""What a profile tells its reader: the headline figures, and a table for the terminal."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

from rocroller.amdgpu.printer import instruction_text
from rocroller.amdgpu.timing.chips import Occupancy
from rocroller.amdgpu.timing.launch import KernelProfile, Traffic
from rocroller.emulator.profiling.figures import CAVEAT, figures, notes, place_of, ranked, title

if TYPE_CHECKING:
    from rich.console import RenderableType

_WORST_INSTRUCTIONS = 5


@dataclass(frozen=True, repr=False)
class Profile:
    """The cycle model's report on the launches of one call. `print` shows a table; a notebook shows the whole page.

    `cycles`, `bank_conflicts` and `traffic` are totals. The other figures are those of the longest launch."""

    launches: tuple[KernelProfile, ...]

    @property
    def _longest(self) -> KernelProfile | None:
        return max(self.launches, key=lambda launch: launch.cycles, default=None)

    @property
    def cycles(self) -> int:
        """Of the whole chip, without the host's time to launch."""
        return sum(launch.cycles for launch in self.launches)

    @property
    def matrix_utilization(self) -> float:
        """The share of the hottest loop's time for which the matrix units are busy, from 0 to 1."""
        return self._longest.matrix_utilization if self._longest else 0.0

    @property
    def bank_conflicts(self) -> int:
        """The cycles that LDS loses to them, on the busiest compute unit."""
        return sum(launch.bank_conflicts for launch in self.launches)

    @property
    def traffic(self) -> Traffic:
        """The bytes moved at each level."""
        return Traffic(*(sum(launch.traffic[n] for launch in self.launches) for n in range(len(Traffic._fields))))

    @property
    def stalls(self) -> dict[str, float]:
        """The share of the waves' time that each cause takes."""
        return dict(self._longest.stalls) if self._longest else {}

    @property
    def occupancy(self) -> Occupancy | None:
        return self._longest.occupancy if self._longest else None

    @property
    def bound(self) -> str | None:
        return self._longest.bound if self._longest else None

    def _distinct(self) -> dict[KernelProfile, int]:
        """Each launch with the number of times that it is made."""
        return {launch: self.launches.count(launch) for launch in dict.fromkeys(self.launches)}

    def html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One self-contained page, which is also written to `path` if there is one."""
        from rocroller.emulator.profiling.page import page

        text = page(self._distinct())
        if path is not None:
            Path(path).write_text(text, encoding="utf-8")
        return text

    def _repr_html_(self) -> str:
        """In a frame, which keeps the page's styles and the notebook's apart."""
        style = "width:100%;height:720px;border:0"
        return (
            f'<iframe title="profile" sandbox="allow-scripts" style="{style}" srcdoc="{escape(self.html())}"></iframe>'
        )

    def __rich_console__(self, *_: object) -> Iterator[RenderableType]:
        from rich.text import Text

        yield from (_table(launch, times) for launch, times in self._distinct().items())
        yield Text(CAVEAT if self.launches else "Nothing is launched.", "dim")

    def __str__(self) -> str:
        from rich.console import Console

        Console(file=(text := io.StringIO()), width=120, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def __repr__(self) -> str:
        headline = f"{self.cycles:,} cycles, matrix units {self.matrix_utilization:.0%}, bound: {self.bound}"
        return f"<modelled profile: {headline}>"


def _table(launch: KernelProfile, times: int) -> RenderableType:
    from rich import box
    from rich.table import Table
    from rich.text import Text

    table = Table(title=Text(title(launch, times)), title_justify="left", show_header=False, box=box.ROUNDED)
    table.add_column(style="bold")
    table.add_column()
    worst = sorted(launch.instructions, key=lambda each: -each.stalls)[:_WORST_INSTRUCTIONS]
    places = [
        f"{each.stalls:,.0f} cycles a wave at {place_of(each.instruction)}: "
        + instruction_text(each.instruction, launch.processor)
        for each in worst
        if each.stalls >= 0.5
    ]
    lists = {
        "Busy": [f"{share:4.0%} {name}" for name, share in ranked(launch.utilization)],
        "Stalled": [f"{share:4.0%} {name}" for name, share in ranked(launch.stalls)],
        "Longest stalls": places,
        "Notes": notes(launch),
    }
    for name, value in figures(launch).items():
        table.add_row(name, Text(value))
    for name, lines in lists.items():
        if lines:
            table.add_section()
            table.add_row(name, Text("\n".join(lines)))
    return table
