"""Code objects: kernels, their descriptors and their metadata in one ELF file."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgpack

from rocroller.amdgpu import descriptor, elf
from rocroller.amdgpu.descriptor import DESCRIPTOR_SIZE, RESERVED_SGPRS
from rocroller.amdgpu.encode import encode
from rocroller.amdgpu.features import Feature
from rocroller.amdgpu.machine import PRELOAD_ENTRY, Argument, Instruction, Kernel
from rocroller.amdgpu.targets import PROCESSORS, has
from rocroller.ir.errors import CodeObjectError, CompilerBug, Line

_ANY_XNACK_AND_SRAMECC = 0x500
_FEATURE_SIGNS = {2: "-", 3: "+"}
_VERSION, _ABI_OF_VERSION = 5, {4: 2, 5: 3, 6: 4}  # version 5 also suits older runtimes
_METADATA_NOTE = ("AMDGPU", 32)
_LINES = ".rocroller.lines"
NOP = (0xBF800000).to_bytes(4, "little")
ENTRY_ALIGNMENT = 256
TAIL_NOPS = 256  # the instruction prefetcher reads past the last kernel


def symbol_name(name: str) -> str:
    """A kernel name that every tool can spell: letters, digits and underscores, in any script."""
    return re.sub(r"\W", "_", name) or "_"


def _argument_metadata(argument: Argument) -> dict[str, Any]:
    return {
        **({".address_space": "global"} if argument.kind == "global_buffer" else {}),
        **({".name": argument.name} if argument.name else {}),
        ".offset": argument.offset,
        ".size": argument.size,
        ".value_kind": argument.kind,
    }


def _kernel_metadata(kernel: Kernel) -> dict[str, Any]:
    """The keys are in order, as LLVM writes them."""
    return {
        ".agpr_count": kernel.agprs,
        ".args": [_argument_metadata(argument) for argument in kernel.arguments],
        ".group_segment_fixed_size": kernel.lds_bytes,
        ".kernarg_segment_align": 8,
        ".kernarg_segment_size": kernel.kernarg_size,
        ".max_flat_workgroup_size": kernel.max_workgroup_size,
        ".name": kernel.name,
        ".private_segment_fixed_size": kernel.scratch_bytes,
        ".sgpr_count": descriptor.scalar_registers(kernel),
        ".symbol": f"{kernel.name}.kd",
        ".vgpr_count": descriptor.vector_registers(kernel),
        ".wavefront_size": 64,
    }


def _line_table(kernels: Sequence[Kernel]) -> bytes:
    """File names, and for each kernel the (address, file, line) at which the line changes; file -1 is none."""
    files: dict[str, int] = {}
    changes: dict[str, list[tuple[int, int, int]]] = {}
    for kernel in kernels:
        current, changes[kernel.name] = None, []
        for item in kernel.code:
            if isinstance(item, Instruction) and item.line != current:
                current = item.line
                place = (files.setdefault(current.file, len(files)), current.number) if current else (-1, 0)
                changes[kernel.name].append((item.address, *place))
    return bytes(msgpack.packb([[os.fsencode(file) for file in files], changes]))


def write_code_object(kernels: Sequence[Kernel], processor: str) -> bytes:
    """The kernels must be finished, and have distinct names that `symbol_name` would leave alone."""
    names = [kernel.name for kernel in kernels]
    if len(set(names)) < len(names) or any(name != symbol_name(name) for name in names):
        raise CompilerBug(f"Kernel names must be distinct symbols, unlike {names!r}.")
    text, spans = bytearray(), []
    for kernel in kernels:
        text += NOP * (-len(text) % ENTRY_ALIGNMENT // 4)
        code = encode(kernel.code)
        spans.append((len(text), len(code)))
        text += code
    text += NOP * TAIL_NOPS
    metadata = {
        "amdhsa.kernels": [_kernel_metadata(kernel) for kernel in kernels],
        "amdhsa.target": f"amdgcn-amd-amdhsa--{processor}",
        "amdhsa.version": [1, 2],
    }
    notes = elf.note(*_METADATA_NOTE, msgpack.packb(metadata))
    symbol_names = [name + suffix for name in names for suffix in ("", ".kd")]
    writer = elf.ElfWriter(symbol_names, notes, bytes(text), DESCRIPTOR_SIZE * len(kernels), _line_table(kernels))
    descriptors = b""
    symbols: list[elf.Symbol] = []
    for kernel, (start, size) in zip(kernels, spans, strict=True):
        entry, at = writer.addresses[".text"] + start, writer.addresses[".rodata"] + len(descriptors)
        descriptors += descriptor.pack_descriptor(kernel, entry - at)
        symbols += elf.Symbol(kernel.name, entry, size), elf.Symbol(f"{kernel.name}.kd", at, DESCRIPTOR_SIZE)
    flags = PROCESSORS[processor].machine | _ANY_XNACK_AND_SRAMECC
    return writer.write(flags, _ABI_OF_VERSION[_VERSION], descriptors, symbols)


def _unpack(data: bytes, what: str) -> Any:
    try:
        return msgpack.unpackb(data)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise CodeObjectError(f"The code object's {what} is not valid MessagePack: {error}") from None


def _field(record: object, key: str, type_: type, default: object = None) -> Any:
    value = record.get(key, default) if isinstance(record, dict) else None
    if not isinstance(value, type_) or (isinstance(value, int) and not 0 <= value < 1 << 31):
        raise CodeObjectError(f"The code object's metadata has no valid {key}.")
    return value


def _can_be_quoted(path: bytes) -> bool:
    """Reports show source lines, and reading a device or a pipe might never end."""
    return b"\0" not in path and (os.path.isfile(path) or not os.path.exists(path))


class CodeObject:
    """A code object of any compiler. `names` are its kernels; each is decoded when first asked for."""

    def __init__(self, data: bytes) -> None:
        self._elf = elf.ElfReader(data)
        self.version = next((v for v, abi in _ABI_OF_VERSION.items() if abi == self._elf.abi_version), 0)
        if not self.version:
            raise CodeObjectError("Only code objects of versions 4, 5 and 6 can be read.")
        machine = self._elf.flags & 0xFF
        self.processor = next((name for name, each in PROCESSORS.items() if each.machine == machine), "")
        if not self.processor:
            raise CodeObjectError(f"The code object is for processor {machine:#x}, not for {', '.join(PROCESSORS)}.")
        settings = {"sramecc": self._elf.flags >> 10 & 3, "xnack": self._elf.flags >> 8 & 3}
        features = "".join(f":{name}{_FEATURE_SIGNS[n]}" for name, n in settings.items() if n in _FEATURE_SIGNS)
        self.target = self.processor + features
        self.xnack = ":xnack-" not in features  # whether memory instructions may be replayed
        notes = [_unpack(note, "metadata") for note in self._elf.notes(*_METADATA_NOTE)]
        if not notes:
            raise CodeObjectError("The code object has no metadata note, so its kernels' arguments are unknown.")
        records = [record for note in notes for record in _field(note, "amdhsa.kernels", list)]
        self.metadata: dict[str, Any] = {**notes[0], "amdhsa.kernels": records}
        self._records = {_field(record, ".name", str): record for record in records}
        self.names = tuple(self._records)
        self._symbols = self._elf.symbols()
        self._kernels: dict[str, Kernel] = {}

    @cached_property
    def image(self) -> bytes:
        """The loaded bytes, from address 0."""
        return self._elf.image()

    @property
    def variables_at(self) -> int:
        """Where the image's writable variables start. They run to its end."""
        return min((s.address for s in self._elf.sections if s.name in (".data", ".bss")), default=len(self.image))

    def _descriptor_at(self, name: str) -> int:
        if name not in self._records:
            raise CodeObjectError(f"The code object has no kernel {name!r}. It has: {', '.join(self.names) or 'none'}.")
        symbol = _field(self._records[name], ".symbol", str)
        if symbol not in self._symbols:
            raise CodeObjectError(f"The code object lacks the symbol {symbol!r}, the descriptor of {name}.")
        return self._symbols[symbol].address

    def header(self, name: str, reserved_sgprs: int = RESERVED_SGPRS) -> tuple[Kernel, int]:
        """What a kernel's descriptor says, without decoding, and the address of its entry."""
        at = self._descriptor_at(name)
        data = self._elf.bytes_from(at, f"The descriptor of {name}")
        kernel, offset = descriptor.unpack_descriptor(name, data, reserved_sgprs)
        if (at + offset) % ENTRY_ALIGNMENT:
            raise CodeObjectError(f"The entry of {name} is not aligned to {ENTRY_ALIGNMENT} bytes.")
        return kernel, at + offset

    def entry(self, name: str) -> int:
        return self.header(name)[1]

    def code_bytes(self, name: str) -> bytes:
        """To the end of the kernel's symbol or, if that has no size, of its section."""
        entry = self.entry(name)
        symbol = self._symbols.get(self._records[name][".symbol"].removesuffix(".kd"))
        size = symbol.size if symbol and symbol.address == entry else 0
        return self._elf.bytes_from(entry, f"The entry of {name}", executable=True)[: size or None]

    def kernel(self, name: str) -> Kernel:
        if name not in self._kernels:
            from rocroller.amdgpu.decode import decode

            # Without architected scratch only the SGPRs that a kernel needs are reserved,
            # which the descriptor does not record.
            reserves_all = has(self.processor, Feature.ARCHITECTED_SCRATCH)
            kernel, _ = self.header(name, RESERVED_SGPRS if reserves_all else 4 * self.xnack)
            record = self._records[name]
            kernel.max_workgroup_size = _field(record, ".max_flat_workgroup_size", int)
            kernel.kernarg_bytes = max(kernel.kernarg_bytes, _field(record, ".kernarg_segment_size", int))
            kernel.arguments = [
                Argument(
                    _field(argument, ".offset", int),
                    _field(argument, ".size", int),
                    _field(argument, ".value_kind", str),
                    _field(argument, ".name", str, ""),
                )
                for argument in _field(record, ".args", list, [])
            ]
            kernel.code = decode(self.code_bytes(name), self.processor, (0, PRELOAD_ENTRY * bool(kernel.preloaded)))
            self._attach_lines(kernel)
            self._kernels[name] = kernel
        return self._kernels[name]

    def _attach_lines(self, kernel: Kernel) -> None:
        if (section := self._elf.section(_LINES)) is None:
            return
        try:
            names, tables = _unpack(section.data, "line table")
            files = {n: os.fsdecode(f) for n, f in enumerate(names) if _can_be_quoted(f)}
            changes = [(int(at), Line(files[f], int(n)) if f in files else None) for at, f, n in tables[kernel.name]]
        except (ValueError, TypeError, LookupError, OverflowError):
            raise CodeObjectError("The code object's line table is corrupt.") from None
        changes.reverse()
        line = None
        for item in kernel.code:
            if isinstance(item, Instruction):
                while changes and changes[-1][0] <= item.address:
                    line = changes.pop()[1]
                item.line = line


def read_code_object(data: bytes) -> CodeObject:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise CodeObjectError(f"A code object is the bytes of an ELF file, not a {type(data).__name__}.")
    return CodeObject(bytes(data))
