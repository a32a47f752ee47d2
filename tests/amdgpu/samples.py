"""Random valid operands and modifiers for any row of the table."""

from rocroller.amdgpu.isa.constants import inline_values, is_inline, literal_value, width_of
from rocroller.amdgpu.isa.formats import formats_of, varying_dwords
from rocroller.amdgpu.isa.rows import Encoding, Unit
from rocroller.amdgpu.machine import Instruction
from rocroller.amdgpu.registers import EXEC, M0, VCC, agpr, sgpr, vgpr

DPP_CONTROLS = [0x00, 0x1B, 0xE4, 0x101, 0x11F, 0x128, 0x130, 0x134, 0x138, 0x13C, 0x140, 0x141, 0x142, 0x143, 0x153]
FLOATS = ("f16", "f32", "f64")


def some_register(rng, file, count, limit):
    if file == "s":
        step = min(count, 4)
        return sgpr(rng.randrange((min(limit, 102) - count) // step + 1) * step, count)
    step = min(count, 2)
    return (vgpr if file == "v" else agpr)(rng.randrange((limit - count) // step + 1) * step, count)


def some_constant(rng, kind, slot):
    if kind == "c":
        return rng.choice(list(inline_values(slot.type).values()))
    if kind == "i":
        return rng.getrandbits(width_of(slot.type))
    while is_inline(value := literal_value(rng.getrandbits(32), slot.type), slot.type):
        pass
    return value


def source_bits(rng, row, wanted):
    sources = [slot for slot in row.slots if slot.field.startswith("src")]
    return sum(rng.getrandbits(1) << int(slot.field[3]) for slot in sources if wanted(slot))


def arithmetic_modifiers(rng, row, form):
    modifiers = {}
    sources = sum(slot.field.startswith("src") for slot in row.slots)
    if row.encoding is Encoding.VOP3P and "mix" not in row.traits:
        if row.name.startswith("v_pk_"):
            modifiers = {"op_sel": rng.getrandbits(sources), "op_sel_hi": rng.getrandbits(sources) | 4 * (sources == 2)}
        if row.slots[1].type in ("pk_f16", "pk_f32"):
            modifiers |= {"neg": rng.getrandbits(sources), "neg_hi": rng.getrandbits(sources)}
        return modifiers
    plain_floats = row.name.startswith("v_cvt_scalef32") and row.slots[0].dwords + row.slots[1].dwords > 4
    for name in ("neg", "abs"):
        if name in formats_of(row)[form].modifiers and not plain_floats:
            modifiers[name] = source_bits(rng, row, lambda slot: slot.type in FLOATS)
    if "mix" in row.traits:
        return modifiers | {"op_sel": rng.getrandbits(3), "op_sel_hi": rng.getrandbits(3), "clamp": rng.getrandbits(1)}
    if "op_sel" in row.traits:
        modifiers["op_sel"] = rng.getrandbits(4) & (15 if "byte_sel" in row.traits else 8 | (1 << sources) - 1)
    elif "omod" in formats_of(row)[form].modifiers and all(slot.type in FLOATS for slot in row.slots):
        modifiers |= {"omod": rng.getrandbits(2), "clamp": rng.getrandbits(1)}
    if "bitop3" in row.traits:
        modifiers["bitop3"] = rng.getrandbits(8)
    return modifiers


def vector_modifiers(rng, row, form):
    modifiers = arithmetic_modifiers(rng, row, form) if row.slots else {}
    if form == "long":
        modifiers["e64"] = 1
    if form == "dpp":
        wide = any(slot.dwords > 1 and slot.type != "mask" for slot in row.slots)
        modifiers |= {"dpp": 0x151 if wide else rng.choice(DPP_CONTROLS), "bound_ctrl": rng.getrandbits(1)}
        modifiers |= {"row_mask": rng.getrandbits(4), "bank_mask": rng.getrandbits(4)}
    if form == "sdwa":
        known = formats_of(row)[form].modifiers
        modifiers |= {name: rng.randrange(7) for name in ("src0_sel", "src1_sel") if name in known}
        if "dst_sel" in known and "no_dst_sel" not in row.traits:
            modifiers |= {"dst_sel": rng.randrange(7), "dst_unused": rng.randrange(3)}
        if "no_dst_sel" not in row.traits and "ldexp" not in row.name:
            modifiers["sext"] = source_bits(rng, row, lambda slot: slot.type not in (*FLOATS, "bf16", "mask"))
    return modifiers


def some_modifiers(rng, row, form, processor):
    if row.unit is Unit.VALU:
        return vector_modifiers(rng, row, form)
    modifiers = {}
    for name, modifier in formats_of(row)[form].modifiers.items():
        width = sum(width for _, width in modifier.runs)
        modifiers[name] = rng.getrandbits(width) - (modifier.signed << width - 1)
    if row.matrix and row.matrix.a == "f8f6f4":
        modifiers |= {"cbsz": rng.randrange(5), "blgp": rng.randrange(5), "abid": 0}
    if "s_buffer" in row.name and "offset" in modifiers:
        modifiers["offset"] &= 0xFFFFF
    if processor == "gfx90a":
        modifiers.pop("sc1", None)
    if "cache" in row.traits or row.name.startswith("s_mem"):
        return {name: modifiers[name] for name in ("sc0", "sc1") if "sc1" in modifiers}
    return modifiers


def some_instruction(rng, row, form, processor, registers=256):
    """An instruction that takes the given format of the row, on the first so many registers of each file."""
    fields = formats_of(row)[form].fields
    modifiers = some_modifiers(rng, row, form, processor)
    kinds = [[kind for kind, _ in fields[slot.field].marks if kind in slot.takes] for slot in row.slots]
    shared_file = rng.choice("va")
    bus_is_taken = row.unit is Unit.VALU and any(row.slots[n].type == "mask" for n in row.reads)
    operands = []
    for n, (slot, choices) in enumerate(zip(row.slots, kinds, strict=True)):
        if slot.takes.startswith("va") and slot.field not in ("src0", "src1"):
            choices = [kind for kind in choices if kind in (shared_file, "c")]
        if bus_is_taken and slot.type != "mask":
            choices = [kind for kind in choices if kind not in "sk" or n not in row.reads]
        kind = rng.choice(choices) if choices else "vcc"
        bus_is_taken |= n in row.reads and (kind == "k" or (kind == "s" and row.unit is Unit.VALU))
        if kind == "s" and row.unit is Unit.SALU and rng.random() < 0.2:
            operands.append(rng.choice([VCC, EXEC] if slot.dwords == 2 else [M0, VCC.part(1), EXEC.part(0)]))
        elif kind in ("s", "v", "a"):
            operands.append(some_register(rng, kind, slot.dwords or 1, registers))
        else:
            operands.append({"vcc": VCC, "-": None}[kind] if kind in ("vcc", "-") else some_constant(rng, kind, slot))
    for n, slot in enumerate(row.slots):
        if not slot.dwords:
            count = varying_dwords(row, slot, operands, modifiers)
            operands[n] = some_register(rng, rng.choice(slot.takes.strip("-")), count, registers) if count else None
    if "div_scale" in row.name:
        operands[3] = operands[2]  # what it scales is the numerator or the denominator
    if row.matrix and not isinstance(operands[3], int) and operands[3].mask & operands[0].mask:
        operands[3] = operands[0]
    return Instruction(row, tuple(operands), modifiers)
