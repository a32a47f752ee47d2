"""The ELF container: a 64-bit little-endian shared object, laid out as the ROCm loader expects."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from struct import Struct, pack
from typing import Any, NamedTuple

from rocroller.ir.errors import CodeObjectError

_HEADER = Struct("<4sBBBBB7xHHIQQQIHHHHHH")
_SEGMENT = Struct("<IIQQQQQQ")
_SECTION = Struct("<IIQQQQIIQQ")
_SYMBOL = Struct("<IBBHQQ")
_NOTE = Struct("<III")
_MAGIC, _EM_AMDGPU, _OS_AMDHSA, _ET_REL, _ET_DYN = b"\x7fELF", 224, 64, 1, 3
_PT_LOAD, _PT_DYNAMIC, _PT_NOTE, _PT_PHDR = 1, 2, 4, 6
_PROGBITS, _SYMTAB, _STRTAB, _RELA, _HASH, _DYNAMIC, _NOTES, _NOBITS, _DYNSYM = 1, 2, 3, 4, 5, 6, 7, 8, 11
_WRITE, _ALLOC, _EXECUTE = 1, 2, 4
_GLOBAL_OBJECT, _GLOBAL_FUNCTION, _PROTECTED = 0x11, 0x12, 3
_PAGE = 0x1000
_LARGEST_IMAGE = 1 << 28


class Symbol(NamedTuple):
    name: str
    address: int
    size: int


class Section(NamedTuple):
    name: str
    type: int
    flags: int
    address: int
    data: bytes
    link: int = 0


class _Spec(NamedTuple):
    type: int
    flags: int
    alignment: int
    link: str = ""
    entry_size: int = 0


# The sections in file order. The unloaded ones come last, and the section headers after them, because the loader takes
# the file's length from those.
_SPECS = {
    ".note": _Spec(_NOTES, _ALLOC, 4),
    ".dynsym": _Spec(_DYNSYM, _ALLOC, 8, ".dynstr", _SYMBOL.size),
    ".hash": _Spec(_HASH, _ALLOC, 4, ".dynsym", 4),
    ".dynstr": _Spec(_STRTAB, _ALLOC, 1),
    ".rodata": _Spec(_PROGBITS, _ALLOC, 64),
    ".text": _Spec(_PROGBITS, _ALLOC | _EXECUTE, 256),
    ".dynamic": _Spec(_DYNAMIC, _ALLOC | _WRITE, 8, ".dynstr", 16),
    ".rocroller.lines": _Spec(_PROGBITS, 0, 1),
    ".symtab": _Spec(_SYMTAB, 0, 8, ".strtab", _SYMBOL.size),
    ".strtab": _Spec(_STRTAB, 0, 1),
    ".shstrtab": _Spec(_STRTAB, 0, 1),
}
_NUMBERS = {name: number for number, name in enumerate(_SPECS, 1)}
_SEGMENT_COUNT = 6
_DYNAMIC_ENTRIES = 6


def _strings(names: Sequence[str]) -> tuple[bytes, list[int]]:
    table, offsets = bytearray(1), []
    for name in names:
        offsets.append(len(table))
        table += name.encode() + b"\0"
    return bytes(table), offsets


def _name_hash(name: str) -> int:
    value = 0
    for byte in name.encode():
        value = (value << 4) + byte
        value = (value ^ (value & 0xF0000000) >> 24) & 0x0FFFFFFF
    return value


def _hash_table(names: Sequence[str]) -> bytes:
    size = len(names) + 1
    buckets, chains = [0] * size, [0] * size
    for number, name in enumerate(names, 1):
        bucket = _name_hash(name) % size
        chains[number], buckets[bucket] = buckets[bucket], number
    return pack(f"<{2 + 2 * size}I", size, size, *buckets, *chains)


def note(owner: str, type_: int, description: bytes) -> bytes:
    name = owner.encode() + b"\0"
    header = _NOTE.pack(len(name), len(description), type_)
    return header + b"".join(part + bytes(-len(part) % 4) for part in (name, description))


class ElfWriter:
    """Lays the sections out when made, so that contents may refer to addresses before `write` takes them."""

    def __init__(self, symbol_names: Sequence[str], notes: bytes, text: bytes, rodata_size: int, lines: bytes) -> None:
        strings, self._name_offsets = _strings(symbol_names)
        section_names, self._section_name_offsets = _strings(list(_SPECS))
        symbols = bytes(_SYMBOL.size * (len(symbol_names) + 1))
        self._contents = {
            ".note": notes,
            ".dynsym": symbols,
            ".hash": _hash_table(symbol_names),
            ".dynstr": strings,
            ".rodata": bytes(rodata_size),
            ".text": text,
            ".dynamic": bytes(16 * _DYNAMIC_ENTRIES),
            ".rocroller.lines": lines,
            ".symtab": symbols,
            ".strtab": strings,
            ".shstrtab": section_names,
        }
        self._offsets: dict[str, int] = {}
        self.addresses: dict[str, int] = {}
        end, skew = _HEADER.size + _SEGMENT_COUNT * _SEGMENT.size, 0
        for name, spec in _SPECS.items():
            self._offsets[name] = end = end + -end % spec.alignment
            skew += _PAGE * bool(spec.flags & (_EXECUTE | _WRITE))  # each kind of access gets pages of its own
            self.addresses[name] = end + skew if spec.flags & _ALLOC else 0
            end += len(self._contents[name])
        self._section_headers = end + -end % 8

    def write(self, flags: int, abi_version: int, rodata: bytes, symbols: Sequence[Symbol]) -> bytes:
        table = bytes(_SYMBOL.size) + b"".join(map(self._symbol, self._name_offsets, symbols))
        at = self.addresses
        dynamic = (6, at[".dynsym"], 11, _SYMBOL.size, 5, at[".dynstr"], 10, len(self._contents[".dynstr"]))
        dynamic_entries = pack(f"<{2 * _DYNAMIC_ENTRIES}Q", *dynamic, 4, at[".hash"], 0, 0)
        self._contents |= {".rodata": rodata, ".dynsym": table, ".symtab": table, ".dynamic": dynamic_entries}
        identity = (_MAGIC, 2, 1, 1, _OS_AMDHSA, abi_version, _ET_DYN, _EM_AMDGPU, 1, 0)
        sizes = (_HEADER.size, _SEGMENT.size, _SEGMENT_COUNT, _SECTION.size, len(_SPECS) + 1, _NUMBERS[".shstrtab"])
        data = bytearray(_HEADER.pack(*identity, _HEADER.size, self._section_headers, flags, *sizes))
        data += b"".join(self._segments())
        for name, offset in self._offsets.items():
            data += bytes(offset - len(data)) + self._contents[name]
        data += bytes(self._section_headers - len(data) + _SECTION.size)
        data += b"".join(map(self._section_header, _SPECS, self._section_name_offsets))
        return bytes(data)

    def _symbol(self, name_offset: int, symbol: Symbol) -> bytes:
        is_code = symbol.address >= self.addresses[".text"]
        kind, section = (_GLOBAL_FUNCTION, ".text") if is_code else (_GLOBAL_OBJECT, ".rodata")
        return _SYMBOL.pack(name_offset, kind, _PROTECTED, _NUMBERS[section], symbol.address, symbol.size)

    def _segments(self) -> Iterator[bytes]:
        def segment(type_: int, access: int, offset: int, address: int, size: int, alignment: int) -> bytes:
            return _SEGMENT.pack(type_, access, offset, address, address, size, size, alignment)

        def over(name: str) -> tuple[int, int, int]:
            return self._offsets[name], self.addresses[name], len(self._contents[name])

        read, read_execute, read_write = 4, 5, 6
        yield segment(_PT_PHDR, read, _HEADER.size, _HEADER.size, _SEGMENT_COUNT * _SEGMENT.size, 8)
        yield segment(_PT_LOAD, read, 0, 0, self._offsets[".rodata"] + len(self._contents[".rodata"]), _PAGE)
        yield segment(_PT_LOAD, read_execute, *over(".text"), _PAGE)
        yield segment(_PT_LOAD, read_write, *over(".dynamic"), _PAGE)
        yield segment(_PT_DYNAMIC, read_write, *over(".dynamic"), 8)
        yield segment(_PT_NOTE, read, *over(".note"), 4)

    def _section_header(self, name: str, name_offset: int) -> bytes:
        spec = _SPECS[name]
        place = (self.addresses[name], self._offsets[name], len(self._contents[name]))
        first_global = int(spec.type in (_SYMTAB, _DYNSYM))
        links = (_NUMBERS.get(spec.link, 0), first_global)
        return _SECTION.pack(name_offset, spec.type, spec.flags, *place, *links, spec.alignment, spec.entry_size)


def _slice(data: bytes, offset: int, size: int, what: str) -> bytes:
    if offset + size > len(data):
        raise CodeObjectError(f"The code object is cut short or corrupt: {what} lies beyond its end.")
    return data[offset : offset + size]


def _string(table: bytes, offset: int) -> str:
    end = table.find(b"\0", offset)
    if end < 0:
        raise CodeObjectError("The code object is corrupt: a name lies outside its string table.")
    return table[offset:end].decode(errors="replace")


class ElfReader:
    """An AMDGPU shared object. Whatever is malformed raises `CodeObjectError`."""

    def __init__(self, data: bytes) -> None:
        if data.startswith((b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB")):
            raise CodeObjectError("This is an offload bundle. Take the code object out with clang-offload-bundler.")
        if data[:4] != _MAGIC:
            raise CodeObjectError("This is not a code object: it does not start as an ELF file does.")
        header = _HEADER.unpack(_slice(data, 0, _HEADER.size, "the ELF header"))
        _, bits, order, _, system, self.abi_version, type_, machine, _, _, _, table, self.flags = header[:13]
        if (bits, order, system, machine) != (2, 1, _OS_AMDHSA, _EM_AMDGPU):
            raise CodeObjectError("This ELF file is not for AMD GPUs under HSA (amdgcn-amd-amdhsa).")
        if type_ != _ET_DYN:
            advice = " Link it with `ld.lld -shared`." if type_ == _ET_REL else ""
            raise CodeObjectError(f"This ELF file is not a shared object, so it cannot be loaded.{advice}")
        count, names_index = header[-2:]
        headers = list(_SECTION.iter_unpack(_slice(data, table, count * _SECTION.size, "the section table")))
        if names_index >= count:
            raise CodeObjectError("The code object has no section headers, which the loader needs.")
        if sum(fields[5] for fields in headers if fields[1] != _NOBITS) > len(data):
            raise CodeObjectError("The code object is cut short or corrupt: its sections are larger than the file.")
        names = _slice(data, headers[names_index][4], headers[names_index][5], "the section names")
        self.sections = [self._section(data, names, fields) for fields in headers]
        self._end = max((fields[3] + fields[5] for fields in headers if fields[2] & _ALLOC), default=0)

    @staticmethod
    def _section(data: bytes, names: bytes, fields: tuple[Any, ...]) -> Section:
        name_offset, type_, flags, address, offset, size, link = fields[:7]
        name = _string(names, name_offset)
        contents = b"" if type_ == _NOBITS else _slice(data, offset, size, f"section {name!r}")
        return Section(name, type_, flags, address, contents, link)

    def section(self, name: str) -> Section | None:
        return next((section for section in self.sections if section.name == name), None)

    def symbols(self) -> dict[str, Symbol]:
        found = {}
        for section in self.sections:
            if section.type in (_SYMTAB, _DYNSYM):
                if section.link >= len(self.sections) or len(section.data) % _SYMBOL.size:
                    raise CodeObjectError(f"The code object's symbol table {section.name!r} is corrupt.")
                for name_offset, _, _, defined_in, address, size in _SYMBOL.iter_unpack(section.data):
                    if defined_in:
                        name = _string(self.sections[section.link].data, name_offset)
                        found[name] = Symbol(name, address, size)
        return found

    def notes(self, owner: str, type_: int) -> Iterator[bytes]:
        for section in self.sections:
            at = 0
            while section.type == _NOTES and at < len(section.data):
                name_size, size, found_type = _NOTE.unpack(_slice(section.data, at, _NOTE.size, "a note"))
                name = _slice(section.data, at + _NOTE.size, name_size, "a note")
                at += _NOTE.size + name_size + -name_size % 4
                if (name, found_type) == (owner.encode() + b"\0", type_):
                    yield _slice(section.data, at, size, "a note")
                at += size + -size % 4

    def bytes_from(self, address: int, what: str, executable: bool = False) -> bytes:
        """From an address to the end of its section."""
        for section in self.sections:
            inside = section.flags & _ALLOC and 0 <= address - section.address < len(section.data)
            if inside and (section.flags & _EXECUTE or not executable):
                return section.data[address - section.address :]
        raise CodeObjectError(
            f"{what} is at {address:#x}, outside the code object's {'code' if executable else 'data'}."
        )

    def image(self) -> bytes:
        """What loading at address 0 puts in memory."""
        if self._end > _LARGEST_IMAGE:
            raise CodeObjectError(f"The code object asks for {self._end >> 20} MiB of memory, which is too much.")
        image = bytearray(self._end)
        for section in self.sections:
            if section.type == _RELA and section.flags & _ALLOC and section.data:
                raise CodeObjectError("The code object has dynamic relocations, which rocroller does not apply.")
            if section.flags & _ALLOC:
                image[section.address : section.address + len(section.data)] = section.data
        return bytes(image)
