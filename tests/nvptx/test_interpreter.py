"""The interpreter gives NumPy's numbers for Triton's PTX, which real GPUs run; and it misses no lost fence or wait."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rocroller as rr
from tests.nvptx.interpreter import TensorMap, entries_of
from tests.nvptx.ordering import Fault
from tests.nvptx.test_asynchronous import operands
from tests.runtime.kernels import floats

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
_SPELLINGS = {"float16": "fp16", "float8_e4m3fn": "fp8e4nv", "int8": "i8", "float32": "fp32", "int32": "i32"}


@triton.jit
def product(a, b, out, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, FORM: tl.constexpr):
    total = tl.zeros((M, N), tl.int32 if a.dtype == tl.int8 else tl.float32)
    for k in range(0, 5 * K, K):
        if FORM == "transposed":
            left, right = a.load([k, 0]).T, b.load([k, 0])
        else:
            left, right = a.load([0, k]), b.load([0, k]).T
        if FORM == "registers":
            left = (-left.to(tl.float32)).to(left.dtype)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    out.store([0, 0], total.to(out.dtype))


class Arrays:
    """Each has a tensor map, which is its number."""

    def __init__(self, arrays, blocks):
        self.arrays, self.blocks = arrays, blocks

    def locate(self, address):
        return self.arrays[address >> 32].reshape(-1).view(np.uint8), address % 2**32

    def tensor_map(self, number):
        x, (rows, columns) = self.arrays[number], self.blocks[number]
        span = min(columns * x.itemsize, 128)
        return TensorMap(number << 32, x.itemsize, x.shape[::-1], x.strides[:1], (span // x.itemsize, rows), span)


@pytest.mark.parametrize(
    ("dtype", "form", "m", "n", "k", "instruction"),
    [
        ("float16", "plain", 128, 128, 64, "wgmma"),
        ("float16", "transposed", 64, 128, 32, "wgmma"),
        ("float16", "transposed", 64, 16, 16, "wgmma"),
        ("float16", "registers", 64, 32, 16, "wgmma"),
        ("float8_e4m3fn", "plain", 64, 32, 64, "wgmma"),
        ("int8", "plain", 32, 32, 64, "mma.sync"),
    ],
)
def test_tritons_products_through_the_copy_engine(dtype, form, m, n, k, instruction):
    a, b = operands(m - 8, n, 5 * k - 16, (dtype, dtype))
    expected, blocks = np.float64(a) @ np.float64(b).T * (-1 if form == "registers" else 1), [(m, k), (n, k), (m, n)]
    if form == "transposed":
        a, b, blocks[:2] = a.T.copy(), b.T.copy(), [(k, m), (k, n)]
    arrays = a, b, np.zeros(expected.shape, np.int32 if dtype == "int8" else np.float16)
    types = [f"tensordesc<{_SPELLINGS[x.dtype.name]}{list(block)}>" for x, block in zip(arrays, blocks, strict=True)]
    constants = {"M": m, "N": n, "K": k, "FORM": form}
    signature = dict(zip(("a", "b", "out"), types, strict=True)) | dict.fromkeys(constants, "constexpr")
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    compiled = triton.compile(triton.compiler.ASTSource(product, signature, constants), target)
    assert instruction in compiled.asm["ptx"]
    (entry,) = entries_of(compiled.asm["ptx"]).values()
    numbers = iter(range(3))
    arguments = [next(numbers) if size == 128 else bytes(size) for size in entry.parameters.values()]
    entry.run(1, compiled.metadata.shared, arguments, Arrays(arrays, blocks))
    assert_array_equal(arrays[2], expected)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (r"fence.proxy.async.shared::cta;", "", "no proxy fence.*bulk_group"),
        (r"cp.async.bulk.wait_group.read 0;", "", "write after a read.*st.shared"),
        (r"(wgmma.wait_group.sync.aligned) 1", r"\1 2", "write after a read.*complete_tx"),
        (r"(wgmma.wait_group.sync.aligned) 0", r"\1 1", "running product's register"),
        (r"wgmma.fence.sync.aligned;", "", "after wgmma.fence"),
        (r"(mbarrier.init.*), 4;", r"\1, 5;", "waits for ever"),
        (r"barrier.sync 1, 64;", "", "not valid|nothing that orders them.*mbarrier"),
    ],
)
def test_a_lost_fence_or_wait_is_a_fault(small_gpu, old, new, complaint):
    a, b = floats(192, 1288, dtype=np.float16), floats(64, 1288, dtype=np.float16)
    compiled = rr.kernel(lambda a, b: (a @ b.T).astype(a.dtype), tile=(64, 64, 256), stream_k="off").compile(a, b)
    assert "tile after tile" in compiled.explain()
    with pytest.raises(rr.DeviceError):
        compiled.with_code_object(re.sub(old, new, compiled.assembly).encode())(a, b)
    fault = small_gpu.crashes.pop()
    assert isinstance(fault, Fault)
    assert re.search(complaint, str(fault))
