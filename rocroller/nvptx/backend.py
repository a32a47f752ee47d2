"""From lane programs to PTX. The driver schedules it and allocates its registers."""

from __future__ import annotations

from rocroller.ir.config import Config
from rocroller.ir.nodes import Program
from rocroller.ir.plan import Binary, KernelInfo, kernels_of
from rocroller.ir.target import Target
from rocroller.nvptx.printer import KernelPrinter

_VERSION = "8.0"  # of PTX; drivers have accepted it since CUDA 12.0


def compile_program(program: Program, target: Target, config: Config) -> Binary:
    kernels = list(kernels_of(program))
    header = f".version {_VERSION}\n.target {target.name}\n.address_size 64\n\n.extern .shared .align 1024 .b8 lds[];\n"
    text = "\n".join([header, *(KernelPrinter(kernel).text() for kernel in kernels)])
    infos = tuple(KernelInfo(node.attrs["launch"].kernel, node.attrs["launch"].shared_bytes) for node in kernels)
    return Binary(text.encode(), lambda: text, infos)
