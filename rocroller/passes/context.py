"""What every pass is given besides the program."""

from __future__ import annotations

from dataclasses import dataclass, field

from rocroller.ir.config import Config
from rocroller.ir.facts import Facts
from rocroller.ir.target import Target


@dataclass(eq=False)
class Context:
    """One attempt to lower a program. Passes add guards to `facts`, and their choices to `notes`."""

    target: Target
    config: Config
    facts: Facts
    shrink: int = 0  # how many earlier attempts did not fit the chip; each makes the compiler's own tiles smaller
    can_shrink: bool = False  # set by a pass that would choose something smaller next time
    notes: list[str] = field(default_factory=list)  # sentences for `explain()`

    def may_spend(self) -> bool:
        """Whether a pass may trade registers or shared memory for speed. Tiles shrink first; then this says no."""
        self.can_shrink |= not self.shrink
        return self.can_shrink
