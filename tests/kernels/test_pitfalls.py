"""Small inputs of kinds on which kernel tools have failed their users: tuning, overlap, processes and tall grids."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rocroller as rr
from tests.runtime.kernels import assign

ROOT = Path(__file__).parents[2]
on_one_of_each_kind = pytest.mark.parametrize("device", ["emulator:gfx942", "cuda:0"], indirect=True)


def size_for(device, on_a_gpu, on_an_emulator):
    """A race needs many workgroups to show on a GPU. The emulator finds it in any two."""
    return on_an_emulator if "emulator" in device else on_a_gpu


def test_tuning_leaves_no_trace_in_what_a_kernel_updates(device):
    @rr.kernel(stages=1, scheduler="priority", tile=64)
    def update(x, ones, total):
        x *= 2
        rr.atomic_add(total, ones - 1, ones)

    x, ones, total = np.array([1, 2, 3]), np.ones(5, int), np.array([10])
    tuned = rr.tune(update, x, ones, total)
    assert len(tuned.tuning.trials) > 1
    for expected in ([2, 4, 6], [15]), ([4, 8, 12], [20]):
        tuned(x, ones, total)
        assert (x.tolist(), total.tolist()) == expected


def add(a, b, out):
    out[...] = a + b


OVERLAPS = {
    "shift": (assign, lambda x: (x[1:], x[:-1])),
    "reversal": (add, lambda x: (x, x[::-1], x)),
    "the same": (add, lambda x: (x, x, x)),
}


@pytest.mark.parametrize("name", OVERLAPS)
def test_an_input_may_overlap_the_output(name, device):
    function, views = OVERLAPS[name]
    kernel = rr.kernel(function, tile=1024)
    kernel(*[view.copy() for view in views(np.arange(6, dtype=np.int32))])  # code for arrays apart must not be reused
    for size in (6, size_for(device, 2**21 + 3, 5003)):
        ours, theirs = np.arange(size, dtype=np.int32), np.arange(size, dtype=np.int32)
        kernel(*views(ours)), function(*views(theirs))
        assert_array_equal(ours, theirs)


def test_a_very_tall_product_in_short_tiles(device):
    rows = size_for(device, 2**20, 2**20 if device.endswith("gfx942") else 2**10) + 1
    product = rr.kernel(lambda a, b: a @ b, tile=(16, 4, 4))(
        np.ones((rows, 4), np.float32), np.eye(4, dtype=np.float32)
    )
    assert (product.min(), product.sum(dtype=float)) == (1, 4 * rows)


@pytest.mark.parametrize("axis", range(3))
def test_65537_programs_along_each_axis(axis, device):

    @rr.kernel
    def add_one(x):
        x[rr.program_id(0) + rr.program_id(1) + rr.program_id(2)] += 1

    x = np.zeros(65537, np.int32)
    add_one[tuple(np.roll([65537, 1, 1], axis))](x)
    assert (x == 1).all()


def run_script(source, cache, device):
    """In a new interpreter, which has started no driver and no thread."""
    environment = os.environ | {"ROCROLLER_CACHE_DIR": str(cache), "ROCROLLER_DEVICE": device}
    done = subprocess.run([sys.executable, "-c", source], cwd=ROOT, env=environment, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()


FORKS = """
import multiprocessing, os, pathlib, random
import numpy as np, rocroller as rr

add_one, fork = rr.kernel(lambda x: x + 1, tile=64), multiprocessing.get_context("fork")
together = fork.Barrier(8)

def work(barrier=None):
    random.seed(0), np.random.seed(0)
    barrier and barrier.wait()
    assert add_one(np.arange(5)).tolist() == [1, 2, 3, 4, 5]

def statuses(count, function, *args):
    children = [fork.Process(target=function, args=args) for _ in range(count)]
    [child.start() for child in children], [child.join() for child in children]
    return [child.exitcode for child in children]

def work_or_be_told_to_spawn():
    try:
        work()
    except rr.DeviceError as error:
        assert "spawn" in str(error) and "emulator" not in os.environ["ROCROLLER_DEVICE"]

import rocroller.amdgpu.backend, rocroller.emulator.launch, rocroller.passes.pipeline  # once, and not in each child
assert statuses(8, work, together) == [0] * 8
(entry,) = pathlib.Path(os.environ["ROCROLLER_CACHE_DIR"]).glob("*/*")
whole = entry.read_bytes()
entry.write_bytes(whole[: len(whole) // 2])
work()
assert len(entry.read_bytes()) == len(whole)
assert statuses(1, work_or_be_told_to_spawn) == [0]
work()
"""


@on_one_of_each_kind
def test_forks_share_an_empty_cache_before_their_parent_launches_and_do_not_hang_after(device, tmp_path):
    run_script(FORKS, tmp_path, device)


RANKS = """
import os, torch, torch.distributed as ranks, rocroller as rr
from tests.runtime.kernels import increment

def work(rank):
    ranks.init_process_group("gloo", f"file://{os.environ['ROCROLLER_CACHE_DIR']}/meeting", rank=rank, world_size=2)
    kernel, x = rr.kernel(increment, stages=1, scheduler="priority", tile=64), torch.arange(4.0) * (rank + 1)
    ranks.barrier()
    total = kernel(x)
    ranks.all_reduce(total)
    assert total.tolist() == [2, 5, 8, 11]

    sent = [rr.tune(kernel, x), kernel.compile(x)] if rank == 0 else [None, None]
    ranks.broadcast_object_list(sent)
    assert all(torch.equal(each(x), x + 1) for each in sent)
    ranks.destroy_process_group()

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


@on_one_of_each_kind
def test_two_ranks_of_torch_share_a_cache_and_send_each_other_kernels(device, tmp_path):
    pytest.importorskip("torch")
    run_script(RANKS, tmp_path, device)
