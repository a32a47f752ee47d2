"""The calls that torch's GPU tensors get, with tensors that only claim to be on a stand-in GPU."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

import rocroller as rr
from tests.compiler.test_torch import TRACERS
from tests.runtime.kernels import count_general_calls, gather, increment, saxpby, staged
from tests.runtime.standins.board import Allocation, aligned_bytes

torch = pytest.importorskip("torch")
pytest.importorskip("torch._dynamo")  # before the stand-in, or it would take this torch for another kind
SIDE = 0x7000


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, is_cpu = True, False

    def get_device(self):
        return 0


@pytest.fixture
def fake(board, monkeypatch):
    """`stream` is torch's current one, and `tensor` makes one of some values."""
    empty = torch.empty

    def new(shape, dtype):
        memory = aligned_bytes(empty(shape, dtype=dtype).nbytes)
        board.allocations[memory.ctypes.data] = Allocation(0, memory)
        return torch.from_numpy(memory).view(dtype).reshape(shape).as_subclass(OnGpu)

    def empty_anywhere(*shape, device=None, **options):
        return new(*shape, **options) if str(device) == "cuda:0" else empty(*shape, device=device, **options)

    def tensor(values, dtype=torch.float32):
        return new((len(values),), dtype).copy_(torch.tensor(values))

    state = SimpleNamespace(stream=0, tensor=tensor)
    monkeypatch.setattr(torch.version, "hip", "6.3" if board.vendor == "hip" else None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda ordinal: SimpleNamespace(cuda_stream=state.stream))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda ordinal: state.stream, raising=False)
    monkeypatch.setattr(torch, "empty", empty_anywhere)
    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", lambda shape, _, dtype: new(shape, dtype))
    return state


def test_launches_go_to_the_current_stream(board, fake, monkeypatch):
    kernel, general = rr.kernel(staged), count_general_calls(monkeypatch)
    for value, fake.stream in enumerate((0, SIDE, SIDE, 0)):
        result = kernel(fake.tensor([value] * 4))
        board.wait_for_stream(fake.stream)
        assert result.tolist() == [3 * value] * 4
    assert len(general) == 1


def test_even_a_first_call_can_be_captured_in_a_graph(board, fake):
    x, index = fake.tensor([1, 2, 3]), fake.tensor([2, 0], torch.int64)
    fake.stream, board.graphs[SIDE] = SIDE, []
    result = rr.kernel(lambda x, index: rr.print(x[0]) or gather(x, index))(x, index)
    graph = board.graphs.pop(SIDE)
    x *= 2
    for work in graph:
        work()
    assert result.tolist() == [6, 2]
    assert board.thread.capture_mode == 0


@pytest.mark.parametrize("step", [1, 100], ids=["dense", "sparse"])
@pytest.mark.parametrize("in_graph", [False, True], ids=["queued", "in a graph"])
def test_a_captured_host_array_goes_as_it_was_at_the_call(board, fake, step, in_graph):
    table, x = np.arange(3.0 * step, dtype=np.float32)[::step], fake.tensor([1, 2, 3])
    kernel, fake.stream = rr.kernel(lambda x: x + table), SIDE
    kernel(x)
    board.graphs.update({SIDE: []} if in_graph else {})
    result = kernel(x)
    graph = board.graphs.pop(SIDE, ())
    table[...] = -1
    kernel(x)  # its scratch would take the place of any that was freed
    rr.synchronize()
    for work in graph:
        work()
    assert result.tolist() == [1, 2 + step, 3 + 2 * step]


@pytest.mark.parametrize("step", [1, 100], ids=["dense", "sparse"])
def test_graphs_share_their_copies_of_a_host_array(board, fake, step):
    table, x = np.arange(step << 16, dtype=np.int32)[::step], fake.tensor([1, 2], torch.int32)
    kernel, fake.stream = rr.kernel(lambda x: table[x]), SIDE

    def captured():
        board.graphs[SIDE] = []
        return kernel(x), board.graphs.pop(SIDE)

    captured()
    tracemalloc.start()
    graphs = [captured() for _ in range(8)]
    ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/rocroller/runtime/staging.py")])
    tracemalloc.stop()
    table += 1
    graphs.append(captured())
    for _, graph in graphs:
        for work in graph:
            work()
    assert [result.tolist() for result, _ in graphs] == [[step, 2 * step]] * 8 + [[step + 1, 2 * step + 1]]
    assert sum(each.size for each in ours.traces) < table.nbytes


def test_a_recognised_call_is_checked_as_a_first_one_is(board, fake, monkeypatch):
    from torch.utils.flop_counter import FlopCounterMode

    kernel, general = rr.kernel(saxpby), count_general_calls(monkeypatch)
    x, y, out = (fake.tensor(range(8)) for _ in range(3))

    def call(first):
        for _ in range(3):
            kernel(x, y, out, 1.0, 1.0)
        kernel(first, y, out, 2.0, 1.0)
        rr.synchronize()
        return out.tolist()

    assert call(x) == [3 * n for n in range(8)]
    assert (len(general), out._version) == (1, 1 + 4)
    assert call(fake.tensor(range(8), torch.int32)) == [3 * n for n in range(8)]
    assert call(fake.tensor(range(16))[::2].as_subclass(OnGpu)) == [5 * n for n in range(8)]
    with pytest.raises(TypeError, match="resolve_neg"):
        call(torch._neg_view(x).as_subclass(OnGpu))
    call(x)
    with FlopCounterMode(display=False):  # as any mode that watches torch's operators, such as make_fx's
        before = len(general)
        kernel(x, y, out, 1.0, 1.0)
        assert len(general) == before + 1
    learning = fake.tensor(range(8)).requires_grad_()
    with torch.no_grad():
        for _ in range(3):
            kernel(learning, y, out, 1.0, 1.0)
    with pytest.raises(ValueError, match="requires a gradient"):
        kernel(learning, y, out, 1.0, 1.0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", TRACERS.values(), ids=TRACERS)
def test_a_warm_call_does_not_slip_past_a_tracer(fake, monkeypatch, tracer):
    kernel, general = rr.kernel(increment), count_general_calls(monkeypatch)
    example, other = fake.tensor([1, 2]), fake.tensor([10, 20])
    compiled = kernel.compile(example)

    def warm_up():
        for _ in range(3):
            kernel(example), compiled(example)

    warm_up()
    assert len(general) == 2
    result = tracer(kernel, example)(other)
    rr.synchronize()
    assert result.tolist() == [11, 21]

    warm_up()
    with pytest.raises(TypeError, match="for a constant"):
        tracer(lambda x: compiled(example), other)


def test_a_warm_kernel_is_traced_inline_when_another_calls_it(board, fake):
    inner, captured = rr.kernel(increment), fake.tensor([1, 2])
    for _ in range(3):
        inner(captured)
    board.launches.clear()
    result = rr.kernel(lambda x: x + inner(captured))(fake.tensor([10, 20]))
    rr.synchronize()
    assert result.tolist() == [12, 23]
    assert len(board.launches) == 1


def test_a_launch_on_a_side_stream_follows_that_streams_earlier_work(board, fake):
    kernel, x = rr.kernel(lambda x: x.__iadd__(1)), fake.tensor([0] * 4)
    for _ in ("cold", "warm"):
        kernel(x)
    rr.synchronize()
    fake.stream = SIDE
    board.enqueue(SIDE, x.fill_, 3)
    kernel(x)
    board.wait_for_stream(0)
    assert x.tolist() == [2] * 4
    board.wait_for_stream(SIDE)
    assert x.tolist() == [4] * 4
