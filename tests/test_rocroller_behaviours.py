"""Our counterparts of the behaviours that AMD's rocRoller pins down in its tests, under the names that it gives them.

Counts of its graphs' nodes describe its own representation. What is tested here is the property behind each."""

import logging
import re
from collections import Counter
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

import rocroller as rr
from rocroller.compiler.listings import format_yaml, parse_yaml
from rocroller.ir import expr, ops
from rocroller.ir.builder import Rewriter
from rocroller.ir.config import Scheduler
from rocroller.ir.coordinates import CoordinateGraph, Merge
from rocroller.ir.nodes import Role
from rocroller.ir.plan import Scalar, kernels_of

TARGETS = "gfx90a", "gfx942", "gfx950"


def integers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-100, 101, shape, np.int32)


def nodes(compiled, after):
    return list(parse_yaml(compiled.yaml(after)).body.walk())


def census(compiled, after):
    return Counter(node.op.name for node in nodes(compiled, after))


def instructions(compiled, pattern):
    return re.findall(rf"^\s*({pattern})\b", compiled.assembly, re.MULTILINE)


# Kernels that run


@rr.kernel
def saxpby(alpha, x, beta, y):
    return alpha * x + beta * y


@pytest.mark.parametrize("level", [logging.WARNING, logging.DEBUG])
def test_saxpby_with_scalars_by_pointer_and_by_value(device, level, caplog):
    caplog.set_level(level)
    x, y = integers(2, 64)
    np.testing.assert_array_equal(saxpby(np.array(22, np.int32), x, 33, y), 22 * x + 33 * y, strict=True)


def test_saxpby_saved_and_loaded(device, tmp_path):
    x, y = integers(2, 64)
    arguments = np.array(22, np.int32), x, 33, y
    saxpby.compile(*arguments).save(tmp_path / "saxpby")
    np.testing.assert_array_equal(rr.Compiled.load(tmp_path / "saxpby")(*arguments), 22 * x + 33 * y)
    with pytest.raises(rr.FileError, match="not other"):
        rr.Compiled.load(tmp_path / "saxpby", name="other")
    with pytest.raises(rr.FileError, match="cannot be read"):
        rr.Compiled.load(tmp_path / "missing")


def test_leaky_relu(device):
    x, alpha = np.random.default_rng(0).uniform(-5, 5, 64).astype(np.float32), np.array(0.9, np.float32)
    result = rr.kernel(lambda x, alpha: np.where(x > 0, x, alpha * x))(x, alpha)
    np.testing.assert_array_equal(result, np.where(x > 0, x, alpha * x), strict=True)


def test_linear_copy_and_the_disabled_product(device):
    a, b = integers(2, 64)
    np.testing.assert_array_equal(rr.kernel(lambda a, b: (a.copy(), a * (a + b)))(a, b), [a, a * (a + b)])


def tile_copy(x, tile):
    out = np.empty_like(x)
    for m, n in rr.grid(x.shape, tile):
        out[m, n] = x[m, n]
    return out


@pytest.mark.parametrize("dtype", [np.int32, np.float16, np.float32, np.float64])
def test_tile_copy(device, dtype):
    x = integers(256, 128).astype(dtype)
    np.testing.assert_array_equal(rr.kernel(tile_copy, workgroup=(4, 2))(x, (16, 4)), x, strict=True)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("dtype", "count"), [("f2", 1), ("f4", 2), ("f8", 4)])
def test_tile_copy_with_a_unit_stride_moves_whole_vectors(target, dtype, count):
    """Each workitem has 8 elements. rocRoller moves them 2 at a time; we move 16 bytes at a time."""
    compiled = rr.kernel(tile_copy, workgroup=64).compile(rr.spec((256, 128), dtype), (64, 8), target=target)
    assert instructions(compiled, r"buffer_load\w+") == ["buffer_load_dwordx4"] * count
    assert instructions(compiled, r"buffer_store\w+") == ["buffer_store_dwordx4"] * count


@rr.kernel(workgroup=(4, 8))
def tile_add(a, b):
    """A's tile is read upside down and turned over, which takes it through shared memory. B stays in registers."""
    out = np.empty_like(b)
    for m, n in rr.grid(b.shape, (8, 64)):
        flipped = a[m, n][::-1]
        out[m, n] = (flipped + flipped)[::-1] + (b[m, n] + b[m, n])
    return out


def test_tensor_tile_add(device):
    a, b = integers(2, 256, 512)
    np.testing.assert_array_equal(tile_add(a, b), (a + a) + (b + b))


@rr.kernel(workgroup=1)
def conditional(out):
    w = rr.program_id(0)
    out[w] = rr.cond(w < 1, lambda: 22, lambda: rr.cond((w > 1) & (w <= 2), lambda: 22, lambda: 66))


def test_conditional_execute(device):
    out = np.zeros(3, np.int32)
    conditional[3](out)
    assert out.tolist() == [22, 66, 22]


def test_do_while_execute(device):
    @rr.kernel(workgroup=1)
    def count(out):
        x = rr.zeros((), rr.int32)
        for _ in rr.do_while(lambda: x < rr.program_id(0)):  # noqa: B023
            x += 1
        out[rr.program_id(0)] = x

    out = np.zeros(3, np.int32)
    count[3](out)
    assert out.tolist() == [1, 1, 2]


SHAPES = [(16,), (64,), (128,), (129,), (256,), (16, 4), (8, 8), (64, 4), (32, 8), (16, 16), (32, 32)]
SHAPES += [(8, 4, 2), (2, 4, 8), (8, 4, 8), (32, 8, 4), (16, 16, 4), (1, 32, 32)]
WORKGROUPS = {
    "workitem": lambda shape: shape,
    "workgroup": lambda shape: (1,) * 3,
    "both": lambda shape: tuple(max(1, rr.cdiv(n // 8, 8) * 8) for n in shape),
}


def indices(out, shape, workgroup):
    x, y, z = index = [rr.program_id(axis) * workgroup[axis] + rr.workitem_id(axis) for axis in range(3)]
    inside = (x < shape[0]) & (y < shape[1]) & (z < shape[2])
    for axis in range(3):
        rr.store(out, (axis, x + y * shape[0] + z * shape[0] * shape[1]), 5 * index[axis], where=inside)


@pytest.mark.parametrize("kind", WORKGROUPS)
def test_indices(device, kind):
    kernels = {}
    for shape in ((*given, 1, 1)[:3] for given in SHAPES):
        workgroup, count = WORKGROUPS[kind](shape), np.prod(shape)
        out = np.zeros((3, rr.cdiv(count, 256) * 256), np.int32)
        kernel = kernels.setdefault(workgroup, rr.kernel(indices, workgroup=workgroup))
        kernel[tuple(map(rr.cdiv, shape, workgroup))](out, shape, workgroup)
        np.testing.assert_array_equal(out[:, :count], 5 * np.indices(shape[::-1])[::-1].reshape(3, -1))
        assert not out[:, count:].any()


# Generated code


@pytest.mark.parametrize("target", TARGETS)
def test_a_uniform_condition_is_a_scalar_compare_and_branch(target):
    def store_if(out, foo):
        @rr.when(foo < rr.program_id(0))
        def _():
            out[rr.program_id(0)] = 1

    compiled = rr.kernel(store_if)[4].compile(rr.spec(4, np.int32), np.int32(1), target=target)
    assert instructions(compiled, r"s_cmpk?_\w+") and instructions(compiled, r"s_cbranch_scc[01]")
    assert not instructions(compiled, r"s_cbranch_(?:vcc|exec)\w+")


@pytest.mark.parametrize("target", TARGETS)
def test_wait_zero(target):
    """Nobody writes a wait. One appears wherever the last access in flight is needed."""
    compiled = rr.kernel(lambda x: x[0] + 1).compile(rr.spec(4, np.int32), target=target)
    assert re.search(r"s_waitcnt.* lgkmcnt\(0\)", compiled.assembly)
    compiled = rr.kernel(lambda x: x + 1, tile=64).compile(rr.spec(64, np.int32), target=target)
    assert re.search(r"s_waitcnt vmcnt\(0\)", compiled.assembly)


@pytest.mark.parametrize("scheduler", get_args(Scheduler))
def test_scopes_keep_outer_values_and_free_inner_ones(scheduler):
    def scopes(x, out, repeats):
        i = rr.arange(256)
        a = x[i] + 11
        for place in range(repeats):

            @rr.when(x[place] >= 0)
            def _():
                c = x[i] + 33
                a[...] = (44 + c) * c + a

            @rr.when(x[place] < 200)
            def _():
                out[1, i] += 4 + (x[i] + 22)

        out[0, i] = a

    kernel, x, out = rr.kernel(scopes, scheduler=scheduler), abs(integers(256)), np.zeros((2, 256), np.int32)
    with rr.device("emulator:gfx942"):
        kernel[1](x, out, 2)
        few, many = (kernel[1].compile(x, out, repeats).kernels[0].vgprs for repeats in (3, 12))
    np.testing.assert_array_equal(out, [x + 11 + 2 * (77 + x) * (x + 33), 2 * (x + 26)])
    assert many == few


# Translation and printing


@rr.kernel(tile=64, workgroup=64)
def negated_square(x, y):
    t = x + y
    return t * -t


@pytest.fixture(scope="module")
def linear():
    every_other = np.zeros(2000, np.int32)[::2]
    return negated_square.compile(every_other, every_other, target="gfx942")


def test_linear_translation(linear):
    program = parse_yaml(linear.yaml("trace"))
    assert [buffer.role for buffer in program.buffers] == [Role.ARGUMENT, Role.ARGUMENT, Role.RESULT]
    assert [node.op.name for node in program.body.body] == ["load", "load", "add", "negative", "multiply", "store"]
    assert not any(node.args for node in program.body.body[:2])
    target = rr.compiler.targets.named("gfx942")
    assert format_yaml(Rewriter().run(program), target) == linear.yaml("trace")


def test_the_grid_follows_from_the_size(linear):
    for size, workgroups in (1000, 16), (64, 1), (68, 2):
        x = np.zeros(2 * size, np.int32)[::2]
        (launch,) = linear.launches(x, x)
        assert (launch.grid, launch.workgroup) == ((workgroups, 1, 1), (64, 1, 1))


def test_an_added_loop_splits_the_index(device):
    @rr.kernel(workgroup=64)
    def looped(x, y):
        out = np.empty_like(x)
        for part in rr.grid(x.shape[0], 16 * 64):
            for m in rr.tiles(part.stop, 64, part.start):
                out[m] = negated_square(x[m], y[m])
        return out

    x, y = integers(2, 2100)
    np.testing.assert_array_equal(looped(x, y), -((x + y) ** 2))
    assert looped.compile(x, y).launches(x, y)[0].grid == (3, 1, 1)


def test_scalars_need_no_indices():
    compiled = negated_square.compile(rr.spec((), np.int32), rr.spec((), np.int32), target="gfx942")
    traced = nodes(compiled, "trace")
    assert [node.op.name for node in traced] == ["load", "load", "add", "negative", "multiply", "store"]
    assert not any(node.shape or list(node.expressions()) for node in traced)


def test_index_formula(linear):
    grid, load = [node for node in nodes(linear, "fuse") if node.op in (ops.GRID, ops.LOAD)][:2]
    place = {grid.attrs["variables"][0]: 2 * 64, expr.position(0): 33}
    assert expr.substitute(load.attrs["offset"], place) == 161 * load.attrs["buffer"].strides[0]


def test_one_coordinate_graph_gives_a_formula_or_a_value():
    graph = CoordinateGraph((Merge(("item", "group"), ("index",), (1, 64)),), ("index",))
    item, group = expr.Var("item", 0, 63), expr.Var("group", 0)
    (formula,) = graph({"item": item, "group": group})
    assert expr.substitute(formula, {item: 33, group: 2}) == graph({"item": 33, "group": 2})[0] == 161


def test_matrix_multiply_translation():
    compiled = rr.kernel(lambda a, b: a @ b).compile(*[rr.spec((64, 64), np.int32)] * 2, target="gfx942")
    a, b, _, product, store = nodes(compiled, "trace")
    assert (a.op, b.op, product.op, store.op) == (ops.LOAD, ops.LOAD, ops.DOT, ops.STORE)
    assert product.args[:2] == (a, b) and store.args == (product,)
    assert not any(isinstance(size, int) for size in product.shape)  # no tile is chosen yet


def test_round_trip(linear):
    target = rr.compiler.targets.named("gfx942")
    for name in linear.passes:
        assert format_yaml(parse_yaml(linear.yaml(name)), target) == linear.yaml(name)
    every_other = np.zeros(2000, np.int32)[::2]
    assert negated_square.configure().compile(every_other, every_other, target="gfx942").dot() == linear.dot()


def test_clean_arguments(linear):
    assert "x_size0" in linear.ir("trace")
    (kernel,) = kernels_of(parse_yaml(linear.yaml()))
    scalars = [each.value for each in kernel.attrs["launch"].arguments if isinstance(each, Scalar)]
    assert "x_size0" in map(repr, expr.free_variables(scalars))
    assert not any(list(node.expressions()) for node in kernel.regions[0].walk())


# Passes


def test_tile_inference():
    def add(x, out, columns):
        total = x[:4, :5] + x[4:8, :columns]
        assert total.shape == (4, 5)
        out[:4, :5] = total

    def multiply(x, out):
        out[...] = x[...] @ x[...]

    x = rr.spec((64, 64), np.float32)
    rr.kernel(add)[1].compile(x, x, 5, target="gfx942")
    with pytest.raises(ValueError, match=r"\(4, 5\) \(4, 7\)"):
        rr.kernel(add)[1].compile(x, x, 7, target="gfx942")
    compiled = rr.kernel(multiply)[1].compile(x, x, target="gfx942")
    (product,) = [node for node in nodes(compiled, "assign_layouts") if node.op is ops.DOT]
    assert product.shape == product.layout.shape == (64, 64) and instructions(compiled, r"v_mfma\w+")


def test_tile_add_loads_each_operand_once():
    compiled = tile_add.compile(*[rr.spec((256, 512), np.int32)] * 2, target="gfx942")
    counts = census(compiled, "assign_layouts")
    assert (counts["load"], counts["add"], counts["to_shared"], counts["from_shared"]) == (2, 3, 1, 1)


@pytest.fixture(scope="module")
def gemm():
    kernel = rr.kernel(
        lambda a, b, c, alpha, beta: alpha * (a @ b) + beta * c, tile=(128, 256, 16), workgroup=256, stream_k="off"
    )
    return kernel.compile(*[rr.spec((1024, 1024), np.float32)] * 3, 2.0, 0.5, target="gfx942")


def test_lower_tensor(gemm):
    assert census(gemm, "trace")["load"] == 3
    fused = census(gemm, "fuse")
    assert (fused["grid"], fused["loop"], fused["dot"], fused["load"]) == (1, 1, 1, 3)
    assert len(gemm.kernels) == 1 and not gemm.kernels[0].spills

    a, b, c = (integers(*shape).astype(np.float32) for shape in [(132, 48), (48, 260), (132, 260)])
    with rr.device("emulator:gfx942"):  # which faults where a register is read that holds nothing
        np.testing.assert_array_equal(gemm(a, b, c, 2.0, 0.5), 2 * (a @ b) + 0.5 * c)


def test_grid(gemm):
    arguments = [rr.spec(shape, np.float32) for shape in [(1000, 64), (64, 260), (1000, 260)]]
    assert gemm.launches(*arguments, 1.0, 1.0)[0].grid == (8 * 2, 1, 1)


def test_increments_are_in_the_loops_body(gemm):
    loops = [node for node in nodes(gemm, None) if node.op in (ops.LOOP, ops.WHILE)]
    assert loops and all(loop.op is ops.WHILE and loop.regions[0].yields[0] in loop.regions[0].body for loop in loops)


def test_reindexing_renames_a_value_in_conditions_and_checks():
    def guarded(a, b):
        first, _ = a[0], b[0]
        rr.check(first > 1)
        rr.cond(first > 1, lambda: b.fill(0), lambda: None)

    program = parse_yaml(rr.kernel(guarded)[1].compile(*[rr.spec(1, np.int32)] * 2, target="gfx942").yaml("trace"))
    a, b = (node for node in program.body.walk() if node.op is ops.LOAD)

    class Renamer(Rewriter):
        def visit(self, old):
            super().visit(old)
            self.new[a] = b

    comparisons = [node for node in Renamer().run(program).body.walk() if node.op is ops.GREATER]
    assert [node.args[0] for node in comparisons] == [b, b]


def test_bindings_are_gone_from_the_lane_program(device):
    @rr.kernel
    def chase(links, out):
        for m in rr.grid(out.shape[0], 1):
            out[m] = links[links[links[m.start]]]

    links, out = np.array([2, 0, 3, 1]), np.zeros(4, np.int64)
    chase(links, out)
    assert out.tolist() == links[links[links]].tolist()
    compiled = chase.compile(links, out)
    assert census(compiled, "trace")["bind"] == 2 and not census(compiled, None)["bind"]


def test_the_guide_names_passes_that_exist(linear):
    guide = (Path(__file__).parents[1] / "docs" / "coming-from-rocroller.md").read_text(encoding="utf-8")
    names = re.findall(r"`([a-z_]+)`", guide.partition("## The compiler")[2])
    assert names and set(names) <= set(linear.passes)
