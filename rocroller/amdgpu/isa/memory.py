"""LDS and vector memory instructions."""

from __future__ import annotations

from collections.abc import Iterator

from rocroller.amdgpu.features import Feature
from rocroller.amdgpu.isa.families import Family
from rocroller.amdgpu.isa.rows import Encoding

DS, MUBUF, FLAT, SCRATCH, GLOBAL = Encoding.DS, Encoding.MUBUF, Encoding.FLAT, Encoding.SCRATCH, Encoding.GLOBAL
_ATOMIC = "load store atomic"


def families() -> Iterator[Family]:
    yield from _lds_transfers()
    yield from _lds_atomics()
    yield from _transfers()
    yield from _loads_to_lds()
    yield from _atomics()
    yield Family(MUBUF, 0x28, "buffer_wbl2", traits="cache")
    yield Family(MUBUF, 0x29, "buffer_inv", "=", "cache", Feature.SCOPES)
    yield Family(MUBUF, 0x29, "buffer_invl2", "=", "cache", Feature.GLC)
    yield Family(MUBUF, 0x3E, "buffer_wbinvl1 buffer_wbinvl1_vol", "=", "cache drains", Feature.GLC)


def _ds(result: str | None, data: str = "", count: int = 1) -> str:
    sources = [f"{field}@va:{data}" for field in ("data", "data1")[:count] if data]
    return f"{f'va:{result}' if result else ''} = addr@v:b32 {' '.join(sources)}"


def _lds_transfers() -> Iterator[Family]:
    for first, bits in ((0x00, "b32"), (0x40, "b64")):
        pair = "b64" if bits == "b32" else "b128"
        yield Family(DS, first + 0x0D, f"ds_write_{bits}", _ds(None, bits), "store")
        yield Family(DS, first + 0x0E, f"ds_write2_{bits} ds_write2st64_{bits}", _ds(None, bits, 2), "store two")
        yield Family(DS, first + 0x36, f"ds_read_{bits}", _ds(bits), "load")
        yield Family(DS, first + 0x37, f"ds_read2_{bits} ds_read2st64_{bits}", _ds(pair), "load two")
    for n, bits in enumerate(("b8", "b16")):
        yield Family(DS, 0x1E + n, f"ds_write_{bits}", _ds(None, bits), "store")
        yield Family(DS, 0x54 + n, f"ds_write_{bits}_d16_hi", _ds(None, bits), "store")
        yield Family(DS, 0x39 + 2 * n, f"ds_read_i{bits[1:]} ds_read_u{bits[1:]}", _ds(bits), "load")
    for n, bits in enumerate(("b96", "b128")):
        yield Family(DS, 0xDE + n, f"ds_write_{bits}", _ds(None, bits), "store")
        yield Family(DS, 0xFE + n, f"ds_read_{bits}", _ds(bits), "load")
    yield Family(DS, 0x56, "ds_read_u8_d16 ds_read_u8_d16_hi ds_read_i8_d16 ds_read_i8_d16_hi", _ds("b8"), "load")
    yield Family(DS, 0x5A, "ds_read_u16_d16 ds_read_u16_d16_hi", _ds("b16"), "load")
    names = "ds_read_b64_tr_b4 - ds_read_b64_tr_b8 ds_read_b64_tr_b16"
    yield Family(DS, 0xE0, names, _ds("b64"), "load", Feature.TRANSPOSED_READS)
    yield Family(DS, 0xE1, "ds_read_b96_tr_b6", _ds("fp6x3"), "load", Feature.TRANSPOSED_READS)
    yield Family(DS, 0x1D, "ds_write_addtid_b32", "= data@va:b32 M0", "store")
    yield Family(DS, 0xB6, "ds_read_addtid_b32", "va:b32 = M0", "load")
    yield Family(DS, 0x3D, "ds_swizzle_b32", _ds("b32"))
    yield Family(DS, 0x3E, "ds_permute_b32 ds_bpermute_b32", "b32 = addr@v:b32 data@v:b32")  # AGPRs crash LLVM


def _lds_atomics() -> Iterator[Family]:
    """The opcode of the form that returns the old value is 0x20 higher."""
    integers = "add_u sub_u rsub_u inc_u dec_u min_i max_i min_u max_u and_b or_b xor_b"
    runs = [(0x15, "add_f32", "b32", 1), (0x5C, "add_f64", "b64", 1)]
    for first, bits in ((0x00, 32), (0x40, 64)):
        runs += [
            (first, " ".join(f"{op}{bits}" for op in integers.split()), f"b{bits}", 1),
            (first + 0x0C, f"mskor_b{bits} - - - cmpst_b{bits} cmpst_f{bits}", f"b{bits}", 2),
            (first + 0x12, f"min_f{bits} max_f{bits}", f"b{bits}", 1),
        ]
        yield Family(DS, first + 0x2D, f"ds_wrxchg_rtn_b{bits}", _ds(f"b{bits}", f"b{bits}"), _ATOMIC)
    for opcode, ops, data, count in runs:
        for offset, infix, result in ((0, "_", None), (0x20, "_rtn_", data)):
            names = " ".join(op if op == "-" else "ds_" + op.replace("_", infix) for op in ops.split())
            yield Family(DS, opcode + offset, names, _ds(result, data, count), _ATOMIC)
    yield Family(DS, 0x17, "ds_pk_add_f16 ds_pk_add_bf16", _ds(None, "b32"), _ATOMIC, Feature.MORE_FLOAT_ATOMICS)
    yield Family(
        DS, 0xB7, "ds_pk_add_rtn_f16 ds_pk_add_rtn_bf16", _ds("b32", "b32"), _ATOMIC, Feature.MORE_FLOAT_ATOMICS
    )


# Each kind of vector memory: its prefix, what it needs, and the operands that come before and after the data.
_SPACES = {
    MUBUF: ("buffer", None, "", "addr@v-:b32x? base@s:b128 soffset@sc:b32"),
    FLAT: ("flat", None, "addr@v:b64", ""),
    SCRATCH: ("scratch", Feature.ARCHITECTED_SCRATCH, "addr@v-:b32", "base@s-:b32"),
    GLOBAL: ("global", None, "addr@v:b32x?", "base@s-:b64"),
}
_LOADS = {
    **dict(enumerate(("ubyte:b8", "sbyte:b8", "ushort:b16", "sshort:b16"), 0x10)),
    **dict(enumerate(("dword:b32", "dwordx2:b64", "dwordx3:b96", "dwordx4:b128"), 0x14)),
    **dict(enumerate(("ubyte_d16:b8", "ubyte_d16_hi:b8", "sbyte_d16:b8", "sbyte_d16_hi:b8"), 0x20)),
    **dict(enumerate(("short_d16:b16", "short_d16_hi:b16"), 0x24)),
}
_STORES = {
    **dict(enumerate(("byte:b8", "byte_d16_hi:b8", "short:b16", "short_d16_hi:b16"), 0x18)),
    **dict(enumerate(("dword:b32", "dwordx2:b64", "dwordx3:b96", "dwordx4:b128"), 0x1C)),
}


def _transfers() -> Iterator[Family]:
    for encoding, (prefix, needs, before, after) in _SPACES.items():
        for opcode, text in _LOADS.items():
            suffix, bits = text.split(":")
            signature = f"va:{bits} = {before} {after}"
            yield Family(encoding, opcode, f"{prefix}_load_{suffix}", signature, "load", needs)
        for opcode, text in _STORES.items():
            suffix, bits = text.split(":")
            signature = f"= {before} data@va:{bits} {after}"
            yield Family(encoding, opcode, f"{prefix}_store_{suffix}", signature, "store", needs)


def _loads_to_lds() -> Iterator[Family]:
    buffer, global_ = (f"= {' '.join(_SPACES[encoding][2:])} M0" for encoding in (MUBUF, GLOBAL))
    narrow = [(0x10 + n, 0x26 + n, None, Feature.GLOBAL_LOADS_TO_LDS) for n in range(5)]
    for opcode, global_opcode, buffers, globals_ in [
        *narrow,
        (0x16, 0x7E, Feature.WIDE_LOADS_TO_LDS, Feature.WIDE_LOADS_TO_LDS),
        (0x17, 0x7D, Feature.WIDE_LOADS_TO_LDS, Feature.WIDE_LOADS_TO_LDS),
    ]:
        suffix = _LOADS[opcode].split(":")[0]
        yield Family(MUBUF, opcode, f"buffer_load_{suffix}_lds/buffer_load_{suffix}", buffer, "load to_lds", buffers)
        yield Family(GLOBAL, global_opcode, f"global_load_lds_{suffix}", global_, "load to_lds", globals_)


def _atomics() -> Iterator[Family]:
    integers = "swap - add sub smin umin smax umax and or xor inc dec"
    wide = " ".join(op if op == "-" else f"{op}_x2" for op in integers.split())
    more = Feature.MORE_FLOAT_ATOMICS
    for encoding in (MUBUF, FLAT, GLOBAL):
        prefix, _, before, after = _SPACES[encoding]
        for opcode, ops, result, data, needs in (
            (0x40, integers, "b32", "b32", None),
            (0x41, "cmpswap", "b32", "b64", None),
            (0x4D, "add_f32 pk_add_f16", "b32", "b32", more if encoding is FLAT else None),
            (0x4F, "add_f64 min_f64 max_f64", "b64", "b64", None),
            (0x52, "pk_add_bf16", "b32", "b32", Feature.BF16_BUFFER_ATOMICS if encoding is MUBUF else more),
            (0x60, wide, "b64", "b64", None),
            (0x61, "cmpswap_x2", "b64", "b128", None),
        ):
            names = [op if op == "-" else f"{prefix}_atomic_{op}" for op in ops.split()]
            takes = "v" if "_f" in ops or "_bf" in ops else "va"  # LLVM misassembles float atomics on AGPRs
            sources = f"{before} data@{takes}:{data} {after}"
            yield Family(encoding, opcode, " ".join(names), f"= {sources}", _ATOMIC, needs)
            returning = " ".join([name if name == "-" else f"{name}_rtn/{name}" for name in names])
            signature = f"+data@{takes}:{data} = {after}" if encoding is MUBUF else f"{takes}:{result} = {sources}"
            yield Family(encoding, opcode, returning, signature, f"{_ATOMIC} returns", needs)
