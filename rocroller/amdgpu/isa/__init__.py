"""The instruction table of each processor."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

from rocroller.amdgpu.isa.rows import Row
from rocroller.amdgpu.targets import PROCESSORS, has
from rocroller.ir.errors import TargetError


@cache
def table(processor: str) -> Mapping[str, Row]:
    """A processor's instructions by name. It is built on first use, so importing costs nothing."""
    from rocroller.amdgpu.isa import matrix, memory, scalar, vector
    from rocroller.amdgpu.isa.families import rows_of

    if processor not in PROCESSORS:
        raise TargetError(f"There is no instruction table for {processor!r}, only for {', '.join(PROCESSORS)}.")
    families = [*scalar.families(), *vector.families(), *matrix.families(processor), *memory.families()]
    present = [family for family in families if family.needs is None or has(processor, family.needs)]
    return {row.name: row for family in present for row in rows_of(family, processor)}
