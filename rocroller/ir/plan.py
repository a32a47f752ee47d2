"""What compiling gives the runtime: the launches to make, and the code that they run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rocroller.ir import ops
from rocroller.ir.dtypes import DType
from rocroller.ir.errors import Line
from rocroller.ir.expr import Expr, Index, Var
from rocroller.ir.nodes import Buffer, Node, Program, Region

TENSOR_MAP_BYTES = 128


class Scalar(NamedTuple):
    """A kernel argument of 32 or 64 bits that the host computes, then converts as `dtypes.convert` does."""

    value: Expr
    dtype: DType


class TensorMap(NamedTuple):
    """A kernel argument that describes part of a buffer to a copy engine. Axes are listed fastest first.

    On NVIDIA it is a CUtensorMap: tiled, not interleaved, with zeros past the extents."""

    buffer: Buffer
    offset: Index  # of the first element, in bytes
    extents: tuple[Index, ...]  # each at least 1
    strides: tuple[Index, ...]  # in bytes, of every axis but the first
    box: tuple[Index, ...]  # what one instruction copies; its first axis spans the swizzle: 32, 64 or 128 bytes


@dataclass(frozen=True, eq=False)
class Launch:
    """One GPU kernel's launch, in one dimension. It is skipped when `workgroups` is not positive."""

    kernel: str  # letters, digits and underscores, unique in the program
    workgroups: Index
    workgroup: int  # workitems
    arguments: tuple[TensorMap | Buffer | Scalar, ...]  # in order, each naturally aligned; a buffer is its address
    shared_bytes: int  # AMD code objects declare them; on NVIDIA the launch asks for them
    written: frozenset[Buffer]
    wave: int = 64  # the lanes that shuffles and matrix instructions span
    cluster: int = 1  # adjacent workgroups that run together; the code declares it
    device_only: tuple[Buffer, ...] = ()  # those whose atomics would be lost in fine-grained memory

    def __repr__(self) -> str:
        return f"{self.kernel}[{self.workgroups}, {self.workgroup}]{self.arguments}"


class Repeat(NamedTuple):
    """A loop on the host. Its launches' expressions may use the variable, which runs from 0 to below `stop`."""

    variable: Var
    stop: Index
    step: Index
    steps: tuple[Step, ...]


type Step = Launch | Repeat


def steps_of(region: Region) -> tuple[Step, ...]:
    """The launch plan of a fully lowered program's body."""
    return tuple(
        node.attrs["launch"] if node.op is ops.KERNEL else Repeat(**node.attrs, steps=steps_of(node.regions[0]))
        for node in region.body
    )


def kernels_of(program: Program) -> Iterator[Node]:
    """The KERNEL nodes of a fully lowered program."""

    def within(region: Region) -> Iterator[Node]:
        for node in region.body:
            yield from (node,) if node.op is ops.KERNEL else within(node.regions[0])

    return within(program.body)


@dataclass(frozen=True)
class KernelInfo:
    """One GPU kernel's resources. Registers are known on AMD only: NVIDIA's driver allocates them."""

    name: str
    lds_bytes: int
    vgprs: int | None = None  # accumulator registers included
    sgprs: int | None = None
    occupancy: int | None = None  # waves per SIMD
    spills: int = 0  # registers kept in scratch memory


@dataclass(frozen=True)
class Binary:
    """What a back end makes of a program's kernels."""

    code_object: bytes  # what the driver loads: an ELF file, or PTX text
    assembly: Callable[[], str]  # printed on demand
    kernels: tuple[KernelInfo, ...]
    lines: Mapping[int, Line] = field(default_factory=dict)  # by instruction address, for the emulator's findings
