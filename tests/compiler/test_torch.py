"""Kernels in autograd's graphs and torch.compile's. Plain torch is the judge."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import rocroller as rr
from tests.runtime.kernels import increment, saxpby

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(params=["cpu", "cuda"])
def tensor(request):
    """Makes random tensors."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")
    torch.manual_seed(0)
    torch.compiler.reset()
    return lambda *shape, **options: torch.randn(shape, device=request.param, **options)


@rr.kernel
def gated_backward(gradient, result, x, gate, scale):
    return gradient * gate * scale, gradient * x * scale


def gated_formula(x, gate, scale):
    return x * gate * scale


gated = rr.kernel(gated_formula).with_backward(gated_backward)


def test_a_backward_kernel_passes_torchs_check_of_gradients(tensor):
    x, gate = (tensor(3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(lambda x, gate: gated(x, scale=1.5, gate=gate), (x, gate))


def test_gradients_have_the_form_of_the_result_and_skip_integer_tensors(tensor):
    def backward(gradient, result, counts, x):
        return gradient["scaled"] * counts + gradient["squared"] * 2 * x

    kernel = rr.kernel(lambda counts, x: {"scaled": x * counts.astype(x.dtype), "squared": x * x, "n": x.shape[0]})
    x = tensor(4, requires_grad=True)
    counts = torch.arange(4, device=x.device)
    result = kernel.with_backward(backward)(counts, x)
    (result["scaled"].sum() + result["squared"].sum()).backward()
    assert result["n"] == 4
    torch.testing.assert_close(x.grad, counts + 2 * x.detach())


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # torch's forward mode uses it
def test_a_gradient_is_never_dropped(tensor):
    x, plain = tensor(4, requires_grad=True), rr.kernel(increment)
    with torch.no_grad():
        plain(x)
    plain(x.detach())
    attempts = {
        "Argument x requires a gradient": lambda: plain(x),
        "captured array x requires a gradient": lambda: rr.kernel(lambda y: x + y).with_backward(print)(x),
        "x requires a gradient": lambda: plain.reference(x),
        "gives None": lambda: plain.with_backward(lambda *_: None)(x).sum().backward(),
        "gives 2 gradients, for 1": lambda: plain.with_backward(lambda g, *_: (g, g))(x).sum().backward(),
        "writes to out": lambda: rr.kernel(saxpby).with_backward(print)(x, x, tensor(4), 1, 1),
    }
    for text, attempt in attempts.items():
        with pytest.raises(ValueError, match=text):
            attempt()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ValueError, match="requires a gradient"):
        plain(torch.autograd.forward_ad.make_dual(x.detach(), x.detach()))


def test_autograd_notices_that_a_kernel_overwrote_what_it_saved(tensor):
    kernel, x, saved = rr.kernel(saxpby), tensor(4, requires_grad=True), tensor(4)
    for _ in ("cold", "warm"):
        loss = (x * saved).sum()
        kernel(tensor(4), tensor(4), saved, 1.0, 1.0)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_torch_compile_takes_results_writes_and_explicit_launches_in_one_graph(tensor):
    outer, update = rr.kernel(lambda x, y: (x[:, None] * y[1:], y.shape[0] - 1)), rr.kernel(saxpby)

    @rr.kernel
    def add_index(x):
        rr.store(x, rr.program_id(0), rr.load(x, rr.program_id(0)) + rr.program_id(0))

    def model(x, y):
        doubled = x * 2
        update(x, x.sin(), doubled, 2.0, beta=3)
        add_index[x.shape[0]](doubled)
        table, columns = outer(doubled, y)
        return table.sum(0) / columns

    def expected(x, y):
        return torch.outer(2 * x + 3 * x.sin() + torch.arange(len(x), device=x.device), y[1:]).sum(0) / (len(y) - 1)

    from torch._dynamo.testing import CompileCounterWithBackend

    graphs = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=graphs)
    for x, y in [(tensor(5), tensor(7)), (tensor(9), tensor(4))]:
        torch.testing.assert_close(compiled(x, y), expected(x, y))
    assert graphs.frame_count == 1


def test_a_branch_on_a_size_becomes_a_guard_of_torchs(tensor):
    kernel = rr.kernel(lambda x: x[:2] + 1 if x.shape[0] > 8 else x + 1)
    compiled = torch.compile(
        lambda x: kernel(x).shape[0] + x.sum() * 0, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    assert [compiled(tensor(size)).item() for size in (5, 6, 20)] == [5, 6, 2]


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_torch_compile_differentiates_through_a_backward_kernel(tensor, backend):
    x, gate = tensor(6, requires_grad=True), tensor(6, requires_grad=True)
    compiled = torch.compile(lambda x, gate: gated(x.cos(), gate, 0.5).sum(), fullgraph=True, backend=backend)
    expected = torch.autograd.grad(gated_formula(x.cos(), gate, 0.5).sum(), (x, gate))
    torch.testing.assert_close(torch.autograd.grad(compiled(x, gate), (x, gate)), expected)


def test_inductor_runs_kernels_in_a_cuda_graph():
    if not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")
    update, x = rr.kernel(saxpby), torch.randn(1000, device="cuda")

    def model(x):
        out = torch.empty_like(x)
        update(x, x.cos(), out, 2.0, 3.0)
        return gated(out, x, 0.5) + 1

    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.testing.assert_close(compiled(x), (2 * x + 3 * x.cos()) * x * 0.5 + 1)


def test_torch_compile_keeps_a_kernel_that_only_prints_and_refuses_a_captured_tensor(tensor, capsys):
    show, x = rr.kernel(lambda x: rr.print("size", x.shape[0], np.sign(x * x)[0])), tensor(3)
    torch.compile(lambda x: show(x) or x + 1, fullgraph=True, backend="aot_eager")(x)
    rr.synchronize()
    assert capsys.readouterr().out == "size 3 1.0\n"
    captures = rr.kernel(lambda y: x + y)
    with pytest.raises(Exception, match="captures x"):
        torch.compile(lambda y: captures(y), fullgraph=True, backend="aot_eager")(x)


def _made_fx(function, example, **options):
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(lambda x: function(x), **options)(example)


def _exported(function, example):
    class Model(torch.nn.Module):
        def forward(self, x):
            return function(x)

    return torch.export.export(Model(), (example,)).module()


TRACERS = {"make_fx": _made_fx, "before dispatch": partial(_made_fx, pre_dispatch=True), "export": _exported}


@pytest.mark.parametrize("tracer", TRACERS.values(), ids=TRACERS)
def test_no_tracer_of_torchs_takes_a_result_for_a_constant(tensor, tracer):
    kernel, example, other = rr.kernel(increment), tensor(3), tensor(3)
    for _ in range(3):
        kernel(example)
    torch.testing.assert_close(tracer(lambda x: kernel(x) * 2, example)(other), (other + 1) * 2)
    graph = tracer(lambda x: kernel(example) + x, other)  # a real tensor, even where the tracer's own are fake
    example += 1
    torch.testing.assert_close(graph(other), example + 1 + other)


@pytest.mark.parametrize("tracer", TRACERS.values(), ids=TRACERS)
def test_what_a_tracer_cannot_record_is_refused(tensor, tracer):
    kernel, x = rr.kernel(increment), tensor(3)
    compiled, captures = kernel.compile(x), rr.kernel(lambda: x + 1)
    for function in (compiled, kernel.reference, lambda _: captures()):
        for _ in range(3):
            function(x)
        with pytest.raises(TypeError, match=r"for a constant|has no memory"):
            tracer(function, x)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_torchscripts_tracer_is_refused(tensor):
    kernel = rr.kernel(increment)
    with pytest.raises(TypeError, match=r"Argument x is being traced by `torch\.jit\.trace`"):
        torch.jit.trace(lambda x: kernel(x), tensor(3))


def test_compiled_code_runs_between_torchs_graphs(tensor):
    x = tensor(3)
    plain, on_grid = (
        rr.kernel(increment).compile(x),
        rr.kernel(lambda x: rr.store(x, rr.program_id(0), 0))[1].compile(x),
    )

    def model(x):
        y = plain(x * 2)
        on_grid[2](y)
        return y * 3

    assert torch.compile(model, backend="aot_eager")(x).tolist() == [0, 0, pytest.approx((x[2].item() * 2 + 1) * 3)]


def test_a_changed_global_takes_effect_in_a_graph_unless_the_graph_relies_on_it(tensor):
    settings, x = {"factor": 2.0, "length": 2}, tensor(5)
    kernel = rr.kernel(lambda x: x[: settings["length"]] * settings["factor"])
    compiled = torch.compile(lambda x: kernel(x).mean(), fullgraph=True, backend="aot_eager")
    for settings["factor"] in (2.0, 3.0):
        torch.testing.assert_close(compiled(x), x[:2].mean() * settings["factor"])
    settings["length"] = 3
    with pytest.raises(rr.GuardError, match="since torch recorded"):
        compiled(x)


def test_an_argument_that_a_graph_cannot_hold_only_breaks_the_graph(tensor):
    kernel, x = rr.kernel(lambda x, function: function(x)), tensor(3)
    torch.testing.assert_close(torch.compile(lambda x: kernel(x * 2, np.exp), backend="aot_eager")(x), (x * 2).exp())


def test_a_dtype_may_be_torchs(tensor):
    x = tensor(3)
    assert torch.equal(rr.kernel(lambda x, dtype: x.astype(dtype))(x, torch.bfloat16), x.bfloat16())


def test_a_launch_that_was_made_beforehand_joins_the_graph(tensor):
    launch, x = rr.kernel(lambda x: rr.store(x, rr.program_id(0), 0))[2], tensor(3)
    result = torch.compile(lambda x: launch(x) or x + 1, fullgraph=True, backend="aot_eager")(x)
    assert result.tolist() == [1, 1, (x[2] + 1).item()]


def test_a_kernel_that_an_object_holds_joins_the_graph(tensor):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.step, self.options = rr.kernel(increment), SimpleNamespace(step=rr.kernel(lambda x: 2 * x))

        def forward(self, x):
            return self.options.step(self.step(x))

    x = tensor(3)
    torch.testing.assert_close(torch.compile(Model(), fullgraph=True, backend="aot_eager")(x), 2 * (x + 1))
    assert not hasattr(Model().step, "__get__")  # which torch 2.11's tracer calls even of an instance's attribute
