"""Code objects and their assembly text, against LLVM's assembler, linker and ELF reader."""

import contextlib
import random
import re
from dataclasses import replace

import pytest

from rocroller.amdgpu.assembly import disassemble
from rocroller.amdgpu.code_object import read_code_object, symbol_name, write_code_object
from rocroller.amdgpu.finish import finish
from rocroller.amdgpu.hazards import missing_wait_states
from rocroller.amdgpu.isa import table
from rocroller.amdgpu.machine import PRELOAD_ENTRY, Argument, Instruction, Kernel
from rocroller.amdgpu.registers import sgpr, vgpr
from rocroller.amdgpu.targets import PROCESSORS
from rocroller.ir.errors import CodeObjectError, CompilerBug, Line
from tests.judges import llvm

ARGUMENTS = (Argument(0, 8, "global_buffer", "y"), Argument(8, 4, name="1"), Argument(16, 48))
OPENCL = """
constant float table[4] = {1, 2, 3, 5};
kernel void first(global float *out, global const half *in, int n) {
    local float shared[256];
    int i = __builtin_amdgcn_workitem_id_x();
    shared[i] = table[n & 3] / __builtin_load_halff(in + i);
    __builtin_amdgcn_s_barrier();
    float private_[40];
    for (int k = 0; k < n; k++) private_[k % 40] = shared[(i + k) & 255];
    out[i] = private_[(n * i) % 40];
}
kernel void second(global double *x, long n) { x[__builtin_amdgcn_workgroup_id_z() / n] /= x[0]; }
"""


def small_kernel(processor, name="store_one", line=None, **settings):
    isa = table(processor)
    code = [
        Instruction(isa["s_load_dwordx2"], (sgpr(20, 2), sgpr(0, 2), None), line=line),
        Instruction(isa["v_mov_b32"], (vgpr(1), 1)),
        Instruction(isa["global_store_dword"], (vgpr(0), vgpr(1), sgpr(20, 2)), line=line),
        Instruction(isa["s_endpgm"]),
    ]
    return finish(replace(Kernel(name, code, ARGUMENTS, vgprs=2, sgprs=22), **settings), processor)


def varied_kernels(processor):
    return [
        small_kernel(processor),
        small_kernel(processor, "large", vgprs=256, agprs=256, sgprs=102, lds_bytes=65536, max_workgroup_size=256),
        small_kernel(processor, "odd", vgprs=5, agprs=1, workgroup_ids=(True, True, True), lane_id_dimensions=3),
        small_kernel(processor, "modes", scratch_bytes=24, float_mode=0x31, ieee_mode=False, fp16_overflow=True),
        small_kernel(processor, "no_arguments", arguments=()),
        *(small_kernel(processor, f"preload_{n}", preloaded=n) for n in (1, 5, 14)),
    ]


@pytest.mark.parametrize("processor", PROCESSORS)
def test_llvm_builds_the_same_module_from_our_text(processor):
    code_object = write_code_object(varied_kernels(processor), processor)
    llvm.assert_llvm_agrees(disassemble(code_object), code_object, processor)


def test_descriptors_are_what_llvm_derives_from_the_exact_register_counts():
    """Our own text gives rounded counts, so it could not reveal wrong rounding."""
    counts = [(1, 0, 8), (8, 0, 10), (9, 0, 11), (5, 1, 26), (128, 129, 27), (256, 256, 102)]
    kernels = [small_kernel("gfx942", f"k{n}", vgprs=v, agprs=a, sgprs=s) for n, (v, a, s) in enumerate(counts)]
    text = "".join(
        f".text\nk{n}:\n.rodata\n.amdhsa_kernel k{n}\n"
        ".amdhsa_user_sgpr_kernarg_segment_ptr 1\n.amdhsa_kernarg_size 64\n"
        f".amdhsa_next_free_vgpr {-(-v // 4) * 4 + a if a else v}\n.amdhsa_accum_offset {-(-v // 4) * 4}\n"
        f".amdhsa_next_free_sgpr {s}\n.amdhsa_float_denorm_mode_32 3\n.end_amdhsa_kernel\n"
        for n, (v, a, s) in enumerate(counts)
    )
    ours = bytearray(llvm.sections(write_code_object(kernels, "gfx942"))[".rodata"][1])
    for at in range(16, len(ours), 64):
        ours[at : at + 8] = bytes(8)  # the entry, which the linker fills in
    assert ours.hex(" ", 4) == llvm.sections(llvm.assemble(text, "gfx942"))[".rodata"][1].hex(" ", 4)


def test_the_file_is_laid_out_as_lld_would(tmp_path):
    ours = write_code_object(varied_kernels("gfx942"), "gfx942")
    theirs = llvm.link(llvm.assemble(disassemble(ours), "gfx942"))

    def facts(code_object):
        path = tmp_path / "module.hsaco"
        path.write_bytes(code_object)

        def readelf(*options):
            return llvm.run(llvm.tool("llvm-readelf"), *options, path).decode()

        symbols = re.compile(r"(\d+ (?:FUNC|OBJECT) +GLOBAL) \w+ +\d+ (\S+)")
        return {
            "header": re.findall(r"(?:Class|Data|OS/ABI|ABI Version|Type|Machine|Flags):.*", readelf("-h")),
            "loads": re.findall(r"LOAD .* (R.. 0x\w+)", readelf("-l")),
            "dynamic": {"SYMTAB", "SYMENT", "STRTAB", "STRSZ", "HASH"} & set(re.findall(r"\((\w+)\)", readelf("-d"))),
            "symbols": sorted(symbols.findall(readelf("--syms"))),
            "hashed": sorted(set(symbols.findall(readelf("--hash-symbols")))),
            "notes": readelf("--notes"),
        }

    expected = facts(theirs)
    assert all(expected.values())
    assert facts(ours) == expected


def test_lld_finds_our_symbols_through_the_dynamic_tables(tmp_path):
    (tmp_path / "ours.so").write_bytes(write_code_object(varied_kernels("gfx942"), "gfx942"))
    (tmp_path / "user.o").write_bytes(llvm.assemble(".data\n.quad large.kd", "gfx942"))
    inputs = tmp_path / "user.o", tmp_path / "ours.so"
    llvm.run(llvm.tool("ld.lld"), "-shared", "--no-undefined", "--fatal-warnings", *inputs, "-o", tmp_path / "out.so")


def test_reading_gives_back_the_kernel_and_its_lines():
    line = Line("/some/where.py", 12)
    kernel = small_kernel("gfx950", line=line, lds_bytes=100, preloaded=3, vgprs=5, agprs=9, max_workgroup_size=128)
    module = read_code_object(write_code_object([kernel], "gfx950"))
    read = module.kernel("store_one")
    assert (module.processor, module.names, module.xnack) == ("gfx950", ("store_one",), True)
    assert (read.vgprs, read.agprs, read.sgprs) == (8, 16, 26)
    same = {"code": [], "vgprs": 0, "agprs": 0, "sgprs": 0, "kernarg_bytes": 0, "arguments": ()}
    assert replace(read, **same) == replace(kernel, **same)
    assert tuple(read.arguments) == ARGUMENTS
    body = [item for item in read.code if isinstance(item, Instruction) and item.address >= PRELOAD_ENTRY]
    assert [(item.row.name, item.line) for item in body] == [
        ("s_load_dwordx2", line),
        ("v_mov_b32", None),
        ("s_waitcnt", line),
        ("global_store_dword", line),
        ("s_endpgm", None),
    ]
    assert module.image[module.entry("store_one") :].startswith(module.code_bytes("store_one"))


@pytest.mark.parametrize("dwords", range(1, 15))
def test_the_entry_for_old_firmware_loads_what_new_firmware_would_have(dwords):
    kernel = read_code_object(write_code_object([small_kernel("gfx942", preloaded=dwords)], "gfx942")).kernel(
        "store_one"
    )
    *loads, wait, branch = [i for i in kernel.code if isinstance(i, Instruction) and i.address < PRELOAD_ENTRY]
    loaded = {i.operands[0].index + n: i.modifier("offset") + 4 * n for i in loads for n in range(i.operands[0].count)}
    assert loaded == {2 + n: 4 * n for n in range(dwords)}
    assert wait.modifier("lgkmcnt") == 0
    assert kernel.code[kernel.code.index(branch.operands[0]) + 1].address == PRELOAD_ENTRY


def test_what_users_write_stays_text(tmp_path):
    source = tmp_path / "a\n\ts_trap 2 ;\udcff.py"
    source.write_text('x = "\x0c s_trap 2" # \u2028 */ .end_amdgpu_metadata\n', encoding="utf-8")
    names = ["<lambda>", "größe", "行列", "v0", "exec", "true", "1st", 'a"\ns_trap 2', "", "s_endpgm", "null", "amd"]
    texts = ["\n.end_amdgpu_metadata\ns_trap 2", "a: b # c", "'\"\\", "ü😀", "no", "0x10", "; x", ".end", "global: x"]
    arguments = [Argument(4 * n, 4, name=text) for n, text in enumerate(texts)]
    kernels = [small_kernel("gfx942", symbol_name(name), Line(str(source), 1), arguments=arguments) for name in names]
    code_object = write_code_object(kernels, "gfx942")
    llvm.assert_same_bytes(disassemble(code_object), code_object, "gfx942")


@pytest.mark.parametrize("names", [["a b"], ["twice", "twice"]])
def test_names_that_are_not_distinct_symbols_are_refused(names):
    with pytest.raises(CompilerBug, match="distinct symbols"):
        write_code_object([small_kernel("gfx942", name) for name in names], "gfx942")


@pytest.mark.parametrize("processor", PROCESSORS)
def test_what_clang_built_is_read_without_loss(processor):
    theirs = llvm.compile_opencl(OPENCL, processor)
    module = read_code_object(theirs)
    again = read_code_object(llvm.link(llvm.assemble(disassemble(theirs), processor)))
    assert module.names == ("first", "second")
    assert module.metadata == again.metadata
    for name in module.names:
        assert module.code_bytes(name) == again.code_bytes(name)
        assert module.header(name)[0] == again.header(name)[0]
        assert missing_wait_states(module.kernel(name).code, processor, strict=False) == []
    first = module.kernel("first")
    assert (first.lds_bytes, first.uses_scratch, first.arguments[2][:3]) == (1024, True, (16, 4, "by_value"))


@pytest.mark.parametrize(
    "spoil, complaint",
    [
        (lambda data: "a path", "not a str"),
        (lambda data: b"", "not a code object"),
        (lambda data: b"__CLANG_OFFLOAD_BUNDLE__" + data, "offload bundle"),
        (lambda data: data[:40], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:18] + b"\x3e" + data[19:], "not for AMD GPUs"),
        (lambda data: data[:16] + b"\x01" + data[17:], "ld.lld -shared"),
        (lambda data: data[:8] + b"\x01" + data[9:], "versions 4, 5 and 6"),
        (lambda data: data[:48] + b"\x41" + data[49:], "processor 0x41"),
        (lambda data: data.replace(b"AMDGPU\0", b"AMDCPU\0"), "no metadata"),
        (lambda data: data.replace(b".offset", b".offsat"), r"no valid \.offset"),
        (lambda data: data.replace(b"one.kd\0", b"two.kd\0"), "lacks the symbol"),
        (lambda data: data.replace(b"store_one", b"store_two"), "no kernel 'store_one'. It has: store_two"),
    ],
)
def test_a_malformed_file_is_a_clear_error(spoil, complaint):
    with pytest.raises(CodeObjectError, match=complaint):
        read_code_object(spoil(write_code_object([small_kernel("gfx942")], "gfx942"))).kernel("store_one")


def test_no_corruption_raises_anything_but_a_code_object_error():
    good = write_code_object([small_kernel("gfx942", line=Line("a.py", 1))], "gfx942")
    rng, survivors = random.Random(0), 0
    for at in range(len(good)):
        data = bytearray(good)
        data[at] = rng.choice([0, 0xFF, 0x80, data[at] ^ 1, rng.getrandbits(8)])
        with contextlib.suppress(CodeObjectError):
            survivors += bool(disassemble(data) and read_code_object(data).image)
    assert 0 < survivors < len(good)
