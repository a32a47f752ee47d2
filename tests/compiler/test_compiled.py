"""`rr.Compiled`: running it, looking into it, and launching it from elsewhere."""

import re
import shutil
import subprocess
import xml.etree.ElementTree as ET

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rocroller as rr
from rocroller.compiler import listings, targets
from rocroller.ir.evaluate import evaluate
from rocroller.ir.text import format_program
from tests.judges import llvm
from tests.runtime.kernels import floats, gather, increment, linear, saxpby, staged

TARGETS = ["gfx90a", "gfx942", "gfx950", "sm_80", "sm_90"]
LINEAR_ARGS = floats(40, 48, dtype=np.float16), floats(24, 48, dtype=np.float16), floats(24, dtype=np.float16)


def test_code_from_specs_runs_on_arrays_of_other_sizes(device):
    compiled = rr.kernel(increment).compile(rr.spec((64, 64), rr.float32))
    x = rr.asarray(floats(16, 192))
    assert_array_equal(np.asarray(compiled(x)), floats(16, 192) + 1)


@pytest.mark.parametrize("function", [lambda x: x @ x.T, lambda x: x.sum(0), lambda x: x.T - x.max(1)])
def test_code_for_a_huge_odd_size_takes_small_ones(function):
    compiled = rr.kernel(function).compile(rr.spec((300001, 300001), rr.float32), target="gfx942")
    for shape in ((1, 1), (8, 8), (33, 101)):
        x = np.random.default_rng(0).integers(-3, 4, shape).astype(np.float32)
        np.testing.assert_array_equal(compiled(x), function(x))


def test_a_broken_guard_names_the_sizes_and_not_their_formula():
    compiled = rr.kernel(lambda x: x.sum()).compile(rr.spec((1024, 1024), rr.float16), target="gfx942")
    with pytest.raises(rr.GuardError, match="a size that follows from x_size0 and x_size1 is at most"):
        compiled.launches(rr.spec((4096, 4096), rr.float16))


def test_the_example_that_a_refusal_suggests_gives_code_that_takes_the_call():
    kernel, x = rr.kernel(lambda x: x.sum(1)), floats(3, 101)
    with pytest.raises(rr.GuardError, match=r"x has shape \(3, 101\), and the example had \(4, 8\)") as refusal:
        kernel.compile(floats(4, 8), target="gfx942")(x)
    suggested = eval(re.search(r"`(rr\.spec.*)`", str(refusal.value))[1])
    assert_array_equal(kernel.compile(suggested, target="gfx942")(x), x.sum(1))


def test_a_view_that_is_refused_is_told_to_be_copied_and_an_empty_array_is_taken():
    compiled, x = rr.kernel(increment).compile(rr.spec(300001, rr.float32), target="gfx942"), floats(9)
    for view in (x[1:], x[::2]):
        with pytest.raises(rr.GuardError, match="or pass a copy"):
            compiled(view)
        assert_array_equal(compiled(view.copy()), view + 1)
    assert compiled(np.ones(0, np.float32)).shape == (0,)


def test_an_amd_target_runs_on_its_own_emulator_when_none_is_named():
    assert_array_equal(rr.kernel(increment).compile(floats(3), target="gfx950")(floats(3)), floats(3) + 1)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x, mode: (x.astype(np.float64), mode), "x is a 1-d float32 array, not a 1-d float64 array"),
        (lambda x, mode: (x[::2], mode), "stride of axis 0 of x"),
        (lambda x, mode: (x[:4], mode), r"\(at .*test_compiled\.py:\d+\)"),
        (lambda x, mode: (x, "half"), "mode is the same constant"),
        (lambda x, mode: (x,), "there is an argument mode"),
    ],
)
@pytest.mark.parametrize("is_saved", [False, True], ids=["fresh", "saved"])
def test_arguments_that_break_a_guard_are_refused_with_the_reason(change, reason, is_saved, tmp_path):
    @rr.kernel
    def double_if_long(x, mode):
        return x * 2 if x.shape[0] > 8 and mode == "double" else x / 2

    compiled = double_if_long.compile(floats(64), "double", target="gfx942")
    if is_saved:
        compiled.save(tmp_path / "kernel")
        compiled = rr.Compiled.load(tmp_path / "kernel")
    with pytest.raises(rr.GuardError, match=reason):
        compiled(*change(floats(64), "double"))


def test_launches_are_enough_for_a_foreign_runtime():
    x = floats(300)
    compiled = rr.kernel(staged).compile(x, target="gfx942")
    launches = compiled.launches(x)
    assert [launch.kernel for launch in launches] == [kernel.name for kernel in compiled.kernels]
    for launch in launches:
        rr.emulator.run(compiled.code_object, launch.kernel, launch.grid, launch.workgroup, launch.args)
    arrays = [arg for arg in launches[-1].args if isinstance(arg, np.ndarray)]
    assert any(array is x for array in arrays)
    assert any(np.array_equal(array, 2 * x[::-1] + x) for array in arrays)


def test_the_program_can_be_read_after_every_pass():
    compiled = rr.kernel(linear).compile(*LINEAR_ARGS, target="gfx942")
    texts = {name: compiled.ir(after=name) for name in compiled.passes}
    assert "grid(" not in texts["trace"]
    assert "slots(" in texts["assign_layouts"]
    assert "mma(" in compiled.ir() == texts[compiled.passes[-1]]
    with pytest.raises(ValueError, match="assign_layouts"):
        compiled.ir(after="nothing")


@pytest.mark.parametrize("target", TARGETS)
def test_yaml_gives_back_a_program_that_compiles_to_the_same_code(target):
    compiled = rr.kernel(linear).compile(*LINEAR_ARGS, target=target)
    for name in ("trace", "assign_layouts", None):
        program = listings.parse_yaml(text := compiled.yaml(after=name))
        assert format_program(program) == compiled.ir(after=name)
        assert listings.format_yaml(program, targets.named(target)) == text
    binary = targets.backend_of(targets.named(target)).compile_program(program, targets.named(target), rr.Config())
    assert binary.code_object == compiled.code_object


def test_a_program_from_yaml_keeps_awkward_constants_and_text():
    @rr.kernel
    def awkward(x):
        rr.check((x < 9).all(), '$x: "big"\n\udc80')
        return np.copysign(x, -np.nan), x / -0.0, np.minimum(x, np.inf) * np.float16(0.1)

    x = np.array([1, 2], np.float32)
    program = listings.parse_yaml(awkward.compile(x, target="gfx942").yaml(after="trace"))
    assert '$x: "big"\n\udc80' in program.checks[0].message
    arrays = evaluate(program, {}, {program.buffers[0]: x})
    results = [arrays[buffer.name] for buffer in program.buffers if buffer.role.value == "result"]
    assert_array_equal(results, [-x, [-np.inf, -np.inf], x * np.float16(0.1)])


@pytest.mark.parametrize(
    "text",
    [
        "[",
        "target: gfx942",
        "{target: gfx942, definitions: {}, value: 1}",
        "{target: gfx942, definitions: {}, value: {os.getcwd: []}}",
        "{target: gfx942, definitions: {}, value: {ir.errors.user_line: []}}",
        "{target: gfx942, definitions: {$e: {variable: ['f()', 0, 1]}}, value: $e}",
    ],
)
def test_other_yaml_is_refused(text):
    with pytest.raises(rr.FileError):
        listings.parse_yaml(text)


def test_dot_draws_both_graphs_and_keeps_the_users_text_as_text():
    if not shutil.which("dot"):
        pytest.skip("Graphviz is not installed")
    key = 'a"] \\N &lt;b>'
    kernel = rr.kernel(lambda weights, x: x @ weights[key].T)
    text = kernel.compile({key: LINEAR_ARGS[1]}, LINEAR_ARGS[0], target="gfx942").dot()
    svg = subprocess.run(["dot", "-Tsvg"], input=text, capture_output=True, text=True, check=True).stdout
    labels = {element.text for element in ET.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")}
    assert {"control graph", "coordinate graph", "dot: float32", "Split", "Merge", f"weights[{key!r}]"} <= labels
    assert "stroke-dasharray" in svg


def test_explain_gives_the_resources_the_choices_and_the_assumptions():
    compiled = rr.kernel(linear).compile(*LINEAR_ARGS, target="gfx942")
    text, (kernel,) = compiled.explain(), compiled.kernels
    assert f"{kernel.vgprs} vector and {kernel.sgprs} scalar registers" in text
    assert f"{kernel.occupancy} waves per SIMD, limited by" in text
    assert re.search(r"Choices:\n.*Fused", text, re.S)
    assert "the stride of axis 1 of x is 1" in text
    assert "registers," not in rr.kernel(gather).compile(floats(2), np.arange(2), target="sm_90").explain()


def test_assembly_can_be_edited_and_run():
    x, y, out = floats(5), floats(5, seed=1), np.empty(5, np.float32)
    compiled = rr.kernel(lambda x, y: np.floor(x / 4) + y).compile(x, y, target="gfx942")
    edited = llvm.link(llvm.assemble(compiled.assembly.replace("v_floor_f32", "v_ceil_f32"), "gfx942"))
    assert_array_equal(compiled.with_code_object(edited)(x, y), np.ceil(x / 4) + y)
    assert_array_equal(compiled(x, y), np.floor(x / 4) + y)
    others = {
        "has no kernel": rr.kernel(saxpby).compile(x, y, out, 1, 1, target="gfx942").code_object,
        "other arguments": rr.kernel(lambda x: -x).compile(x, target="gfx942").code_object,
        "is bytes": compiled.assembly,
        "llvm-mc": compiled.assembly.encode(),
    }
    for reason, other in others.items():
        with pytest.raises(rr.CodeObjectError, match=reason):
            compiled.with_code_object(other)
