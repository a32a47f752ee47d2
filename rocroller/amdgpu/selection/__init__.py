"""From a lane program to instructions on virtual registers. Each module here enters the rules for its operations."""

from __future__ import annotations

from rocroller.amdgpu.machine import Kernel
from rocroller.amdgpu.selection import control, conversions, memory, values  # noqa: F401 (for their rules)
from rocroller.amdgpu.selection.selector import Selector
from rocroller.amdgpu.virtual import ESSENTIAL, Routine
from rocroller.ir.nodes import Node


def select(node: Node, processor: str) -> tuple[Routine, Kernel]:
    """A KERNEL's instructions, and its description without code or register counts."""
    s = Selector(node, processor)
    s.select(node.regions[0])
    s.emit("s_endpgm", (), accesses=ESSENTIAL)
    s.blocks[-1].falls_through = False
    launch = s.launch
    kernel = Kernel(
        launch.kernel,
        [],
        s.arguments,
        lds_bytes=launch.shared_bytes,
        max_workgroup_size=launch.workgroup,
        preloaded=s.preloaded,
        kernarg_bytes=s.kernarg_bytes,
        dx10_clamp=False,  # nothing here clamps, and the CDNA4 guide has it take the NaN out of v_maximum3_f32
    )
    return Routine(s.isa, s.blocks, s.entry, s.merges), kernel
