"""Loops and branches that are longer than one branch reaches."""

import numpy as np
import pytest

import rocroller as rr
from rocroller.amdgpu import branches
from rocroller.amdgpu.assembly import disassemble
from rocroller.amdgpu.code_object import write_code_object
from rocroller.amdgpu.encode import BRANCH_REACH
from rocroller.amdgpu.finish import finish
from rocroller.amdgpu.isa import table
from rocroller.amdgpu.machine import Argument, Instruction, Kernel, Label
from rocroller.amdgpu.registers import sgpr, vgpr
from tests.judges import llvm
from tests.kernels.catalogue import CASES, assert_matches

ISA = table("gfx942")


def op(name, *operands, **modifiers):
    return Instruction(ISA[name], operands, modifiers)


def test_a_loop_and_a_branch_in_it_may_each_be_out_of_reach():
    """Of three trips, the second skips the additions."""
    top, skip, count = Label(), Label(), BRANCH_REACH // 8 + 1
    code = [
        op("s_load_dwordx2", sgpr(4, 2), sgpr(0, 2), None),
        op("s_mov_b32", sgpr(6), 3),
        op("s_mov_b32", sgpr(7), 0),
    ]
    code += [top, op("s_cmp_eq_u32", sgpr(6), 2), op("s_cbranch_scc1", skip)]
    code += [op("s_add_u32", sgpr(7), sgpr(7), 1000) for _ in range(count)]
    code += [skip, op("s_sub_u32", sgpr(6), sgpr(6), 1), op("s_cmp_lg_u32", sgpr(6), 0), op("s_cbranch_scc1", top)]
    code += [op("v_mov_b32", vgpr(1), sgpr(7)), op("global_store_dword", vgpr(0), vgpr(1), sgpr(4, 2)), op("s_endpgm")]
    kernel = Kernel("k", code, [Argument(0, 8, "global_buffer")], vgprs=2, sgprs=8)
    code_object, total = write_code_object([finish(kernel, "gfx942")], "gfx942"), np.zeros(1, np.int32)
    rr.emulator.run(code_object, "k", 1, 1, [total])
    assert total[0] == 2 * count * 1000
    llvm.assert_same_bytes(disassemble(code_object), code_object, "gfx942")


@pytest.mark.parametrize("forwards", [False, True])
def test_a_branch_takes_a_hop_as_soon_as_it_must(forwards):
    def hops(between):
        label, nops = Label(), [op("s_nop", 0)] * between
        code = [op("s_cbranch_scc1", label), *nops, label]
        shortened = branches.shorten_branches(code if forwards else code[::-1], ISA["s_branch"])
        write_code_object([Kernel("k", shortened)], "gfx942")
        return len(shortened) > len(code)

    assert [hops(0x7FFF), hops(0x8000)] == [False, True]


@pytest.mark.parametrize(("name", "target"), [("attention", "gfx950"), ("while", "gfx90a")])
def test_hops_may_fall_anywhere(monkeypatch, name, target):
    case, counts = CASES[name], []
    for reach in (BRANCH_REACH, 128):
        monkeypatch.setattr(branches, "BRANCH_REACH", reach)
        compiled = rr.kernel(**case.options)(case.function).compile(*case.args, target=target)
        counts.append(compiled.assembly.count("s_branch"))
    assert counts[0] < counts[1]
    with rr.device(f"emulator:{target}"):
        assert_matches(compiled(*case.args), case.expected())
