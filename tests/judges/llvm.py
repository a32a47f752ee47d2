"""LLVM as the judge of AMD code objects.

Where LLVM 22 is missing, a test that needs it is skipped, or fails if ROCROLLER_REQUIRE_LLVM=1. Assembling,
compiling and linking fall back on the clang and lld inside the `ziglang` package."""

import importlib.util
import os
import shutil
import struct
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import msgpack
import pytest

from tests.judges import check_hazards
from tests.judges.check_hazards import LLVM_SUFFIX, TRIPLE

_approved = set()


def _missing(name):
    message = f"{name}{LLVM_SUFFIX} is not installed"
    if os.environ.get("ROCROLLER_REQUIRE_LLVM") == "1":
        pytest.fail(message)
    pytest.skip(message)


def tool(name):
    """The path of one of LLVM's programs, such as `clang` or `ld.lld`."""
    return shutil.which(name + LLVM_SUFFIX) or _missing(name)


def run(*command, stdin=b""):
    done = subprocess.run([str(word) for word in command], input=stdin, capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[:4000]
    return done.stdout


def _or_zigs(name):
    """The command for clang or ld.lld."""
    if path := shutil.which(name + LLVM_SUFFIX):
        return (path,)
    return (sys.executable, "-m", "ziglang", name) if importlib.util.find_spec("ziglang") else _missing(name)


def _clang(file_name, text, target, *flags):
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, file_name), Path(folder, "out.o")
        source.write_text(text, encoding="utf-8")
        run(*_or_zigs("clang"), "-target", TRIPLE, f"-mcpu={target}", "-nogpulib", *flags, "-c", source, "-o", result)
        return result.read_bytes()


def assemble(text, target):
    """The relocatable object that LLVM makes of assembly text."""
    if llvm_mc := shutil.which("llvm-mc" + LLVM_SUFFIX):
        return run(llvm_mc, f"--triple={TRIPLE}", f"--mcpu={target}", "--filetype=obj", "-o", "-", stdin=text.encode())
    return _clang("in.s", text, target)


def link(relocatable):
    """The code object that lld makes of a relocatable object."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.o").write_bytes(relocatable)
        run(*_or_zigs("ld.lld"), "-shared", Path(folder, "in.o"), "-o", Path(folder, "out.so"))
        return Path(folder, "out.so").read_bytes()


def compile_opencl(source, target, *flags):
    """The code object that clang and lld make of OpenCL C, which has the compiler's builtins and no library."""
    return link(_clang("in.cl", source, target, "-cl-no-stdinc", "-cl-std=CL2.0", "-O2", *flags))


def sections(elf):
    """Each section's address and bytes, by name. This is apart from the reader that is on trial."""
    (table,), (count, names_index) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<HH", elf, 60)
    headers = [struct.unpack_from("<I12xQQQ", elf, table + 64 * n) for n in range(count)]
    names = elf[headers[names_index][2] :]
    return {
        names[name:].split(b"\0", 1)[0].decode(): (at, elf[start : start + size]) for name, at, start, size in headers
    }


def _symbols(parts):
    """Each defined symbol's type, place within its section, and size."""
    names, starts = parts[".strtab"][1], [address for address, _ in parts.values()]
    return {
        names[name:].split(b"\0", 1)[0].decode(): (info, value - starts[section], size)
        for name, info, section, value, size in struct.iter_unpack("<IBxHQQ", parts[".symtab"][1])
        if info >> 4 and 0 < section < len(starts)
    }


def assert_same_bytes(assembly, code_object, target):
    """LLVM assembles the text to the code, descriptors, symbols and metadata of the code object."""
    relocatable = assemble(assembly, target)
    ours, theirs = sections(code_object), sections(relocatable)
    assert code_object[4:9] == relocatable[4:9], "the ABI versions differ"
    assert code_object[48:52] == relocatable[48:52], "the targets in e_flags differ"
    text, expected = ours[".text"][1], theirs[".text"][1]
    if text != expected:
        at = next(n for n in range(0, len(text) + 4, 4) if text[n : n + 4] != expected[n : n + 4])
        pytest.fail(f"at .text+{at:#x} we have {text[at : at + 8].hex()} and LLVM has {expected[at : at + 8].hex()}")
    symbols = _symbols(theirs)
    assert _symbols(ours) == symbols
    descriptors = bytearray(theirs[".rodata"][1])
    for name, (_, at, _) in symbols.items():
        if name.endswith(".kd"):  # what the linker would fill in
            entry = ours[".text"][0] + symbols[name.removesuffix(".kd")][1]
            struct.pack_into("<q", descriptors, at + 16, entry - ours[".rodata"][0] - at)
    assert ours[".rodata"][1].hex(" ", 4) == descriptors.hex(" ", 4), "the descriptors differ"
    if ours[".note"][1] != theirs[".note"][1]:
        metadata = [next(iter(_unpacker(parts[".note"][1][20:]))) for parts in (ours, theirs)]
        assert metadata[0] == metadata[1]
        pytest.fail("the notes hold the same metadata in different bytes")


def _unpacker(data):
    unpacker = msgpack.Unpacker()
    unpacker.feed(data)
    return unpacker


def hazard_findings(code_objects):
    """For each of some code objects of one target, the waits and wait states that LLVM would add."""
    for name in ("llc", "llvm-mc", "llvm-objdump"):
        tool(name)
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{n}.hsaco") for n in range(len(code_objects))]
        for path, code_object in zip(paths, code_objects, strict=True):
            path.write_bytes(code_object)
        return check_hazards.check_all(paths)


def assert_llvm_agrees_on_all(cases):
    """`assert_llvm_agrees` for many (assembly, code object, target), with one set of llc runs for each target."""
    fresh = [case for case in dict.fromkeys(map(tuple, cases)) if case not in _approved]
    by_target = defaultdict(list)
    for assembly, code_object, target in fresh:
        assert_same_bytes(assembly, code_object, target)
        by_target[target].append(code_object)
    for target, code_objects in by_target.items():
        findings = [str(finding) for found in hazard_findings(code_objects) for finding in found]
        assert not findings, f"LLVM would add to the code for {target}:\n" + "\n".join(findings[:30])
    _approved.update(fresh)


def assert_llvm_agrees(assembly, code_object, target):
    """LLVM assembles the text to our bytes, and has no wait or wait state to add."""
    assert_llvm_agrees_on_all([(assembly, code_object, target)])
