"""From lane programs to PTX. The driver schedules it and allocates its registers."""

from __future__ import annotations

from rocroller.ir.config import Config
from rocroller.ir.nodes import Program
from rocroller.ir.plan import Binary, KernelInfo, kernels_of
from rocroller.ir.target import Target
from rocroller.nvptx.asynchronous import OPERATIONS, AsynchronousPrinter
from rocroller.nvptx.printer import KernelPrinter

_VERSION = "8.6"  # of PTX; drivers for CUDA 12.8 and later accept it


def compile_program(program: Program, target: Target, config: Config) -> Binary:
    kernels = list(kernels_of(program))
    is_asynchronous = [any(node.op in OPERATIONS for node in kernel.regions[0].walk()) for kernel in kernels]
    printers = [AsynchronousPrinter if flag else KernelPrinter for flag in is_asynchronous]
    name = target.name + "a" * any(is_asynchronous)  # these instructions exist on this architecture alone
    header = f".version {_VERSION}\n.target {name}\n.address_size 64\n\n.extern .shared .align 1024 .b8 lds[];\n"
    entries = [printer(kernel).text(target.starts_early) for printer, kernel in zip(printers, kernels, strict=True)]
    text = "\n".join([header, *entries])
    infos = tuple(KernelInfo(node.attrs["launch"].kernel, node.attrs["launch"].shared_bytes) for node in kernels)
    return Binary(text.encode(), lambda: text, infos)
