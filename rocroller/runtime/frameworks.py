"""The kinds of array that kernels take: how to see each one's memory, and how to make more of its kind."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from math import gcd
from typing import Any, ClassVar, NamedTuple

import numpy as np

from rocroller.ir import dtypes
from rocroller.ir.errors import DeviceError, describe
from rocroller.runtime import arrays, devices, dlpack, staging
from rocroller.runtime.arrays import Array
from rocroller.runtime.devices import Device
from rocroller.runtime.gpu import DEFAULT_STREAM, Gpu, Loan
from rocroller.runtime.views import View, misaligned, unsupported_dtype, view_of_ndarray


class WarmSource(NamedTuple):
    """Python source for a warm call on a GPU's arrays. `{x}` stands for an array, and `names` are its globals."""

    shape: str
    strides: str
    kind: tuple[str, ...]  # hashable values that tell all else about an array but its address
    address: str
    unfit: str  # whether the array needs the general path's checks; may be empty
    stream: str
    empty: str  # a new array of `{shape}`, `{strides}` and `{dtype}`, which is what `Framework.own_dtype` gives
    wrote: str  # a statement for the tuple `{x}` of arrays that kernels stored to; may be empty
    names: dict[str, Any]
    watched: str = ""  # whether the framework must know of what is done to any array
    modes: tuple[str, ...] = ()  # all that `unfit` and `watched` read and the recogniser does not
    # Given arrays, a quick test of whether others have the same shapes, strides, kinds and fitness.
    recogniser: Callable[..., Callable[..., bool]] | None = None


class Framework(ABC):
    rank: ClassVar[int]  # results are of the highest-ranking kind among the arguments

    @abstractmethod
    def view(self, array: Any, label: str) -> View: ...

    @abstractmethod
    def adopt(self, array: Array) -> Any:
        """A new array of ours, on the host or on a GPU, as this kind."""

    def empty(self, shape: tuple[int, ...], dtype: dtypes.DType, gpu: Gpu) -> tuple[Any, int]:
        """A new array for `finish`, and its address."""
        array = arrays.empty(shape, dtype, gpu)
        return array, array._view.address

    def finish(self, array: Any) -> Any:
        """What the caller gets for an array from `empty`, once the launches that fill it are queued."""
        return self.adopt(array)

    def stream(self, gpu: Gpu) -> int:
        return DEFAULT_STREAM

    def admit(self, array: Any, label: str) -> None:
        """Raise if a kernel must not run on the array."""
        return

    def used(self, operand: Operand, written: bool) -> None:
        """Told after the launches are queued."""
        return

    def warm_source(self, gpu: Gpu) -> WarmSource | None:
        return None

    def own_dtype(self, dtype: dtypes.DType) -> Any:
        return dtype


class Operand(NamedTuple):
    """An array that was passed to a kernel, or that the kernel's function captured."""

    label: str
    array: Any
    framework: Framework
    view: View
    is_captured: bool = False

    @property
    def home(self) -> Device | None:
        """The device that it lives on, if any."""
        return self.array._device if isinstance(self.array, Array) else self.view.gpu

    @property
    def is_copied(self) -> bool:
        """Whether the view is of an aligned copy, as for an array that came off the network or out of a record."""
        return isinstance(self.array, np.ndarray) and not self.array.flags.aligned

    @property
    def place(self) -> str:
        return self.home.name if self.home else "the CPU"


class _NumPy(Framework):
    rank = 0

    def view(self, array: Any, label: str) -> View:
        if type(array) is not np.ndarray and hasattr(array, "mask"):
            cause = f"{label} is a masked array, whose mask a kernel would ignore."
            raise TypeError(describe(cause, fix="pass `.filled(value)`, or `.data` and `.mask`"))
        if array.flags.aligned:
            return view_of_ndarray(array, label)
        return view_of_ndarray(np.array(array), label)._replace(writable=array.flags.writeable)

    def adopt(self, array: Array) -> Any:
        return array._view.owner

    def used(self, operand: Operand, written: bool) -> None:
        if written and operand.is_copied:
            operand.array[...] = operand.view.owner


class _Ours(Framework):
    rank = 1

    def view(self, array: Array, label: str) -> View:
        return array._view

    def adopt(self, array: Array) -> Array:
        return array

    def warm_source(self, gpu: Gpu) -> WarmSource:
        return WarmSource(
            shape="{x}._view.shape",
            strides="{x}._view.strides",
            kind=("{x}._view.dtype", "{x}._view.gpu", "{x}._view.writable"),
            address="{x}._view.address",
            unfit="",
            stream=str(DEFAULT_STREAM),
            empty="new_array({shape}, {dtype}, array_gpu)",
            wrote="",
            names={"new_array": arrays.empty, "array_gpu": gpu},
        )


class _Foreign(Framework):
    """Any other producer of DLPack. Results are of its kind if its package has a `from_dlpack`."""

    rank = 2

    def __init__(self, kind: type) -> None:
        package = kind.__module__.partition(".")[0]
        self._is_immutable = package in ("jax", "jaxlib")  # their capsules do not say so
        self._from_dlpack = getattr(
            sys.modules.get("jax.numpy" if self._is_immutable else package), "from_dlpack", None
        )

    def view(self, array: Any, label: str) -> View:
        if self._is_immutable and isinstance(array, sys.modules["jax"].core.Tracer):
            cause = f"{label} is being traced by JAX, as under `jax.jit` or `jax.grad`, so it has no memory."
            raise TypeError(describe(cause, fix="call the kernel outside, or through `jax.pure_callback`"))
        if self._is_immutable and array.dtype in dtypes.SUPPORTED and not dlpack.carries(array.dtype):
            cause = f"{label} has dtype {array.dtype}, which JAX cannot share one element to a byte."
            raise TypeError(describe(cause, fix="pass `np.asarray` of it, or bytes for `rr.packed`"))
        view = dlpack.read(array, label)
        return view._replace(writable=False) if self._is_immutable else view

    def adopt(self, array: Array) -> Any:
        if self._from_dlpack:
            return self._from_dlpack(array)
        return array if array._view.gpu else array._view.owner

    def used(self, operand: Operand, written: bool) -> None:
        """DLPack orders our stream after the producer's, but gives no way to order the producer's after ours."""
        if gpu := operand.view.gpu:
            if written:
                gpu.wait_for(DEFAULT_STREAM)
            else:
                gpu.keep_alive(operand.view.owner, DEFAULT_STREAM)


def _in_items(array: Any) -> tuple[int, ...] | None:
    """The strides, if they are whole numbers of elements."""
    size = array.itemsize
    return None if gcd(size, *array.strides) < size else tuple([stride // size for stride in array.strides])


class _CuPy(Framework):
    rank = 3

    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]

    def view(self, array: Any, label: str) -> View:
        if array.dtype not in dtypes.SUPPORTED:
            raise unsupported_dtype(label, array.dtype)
        address, strides = array.data.ptr, _in_items(array)
        if address % array.itemsize or strides is None:
            raise misaligned(label, array.itemsize)
        gpu = _gpu_of_framework(self._cupy.cuda.runtime.is_hip, array.device.id)
        return View(address, array.shape, strides, array.dtype, gpu, True, array)

    def adopt(self, array: Array) -> Any:
        return self._cupy.from_dlpack(array)

    def empty(self, shape: tuple[int, ...], dtype: dtypes.DType, gpu: Gpu) -> tuple[Any, int]:
        with self._cupy.cuda.Device(gpu.ordinal):
            array = self._cupy.empty(shape, dtype)
        return array, array.data.ptr

    def finish(self, array: Any) -> Any:
        return array

    def stream(self, gpu: Gpu) -> int:
        return int(self._cupy.cuda.get_current_stream(gpu.ordinal).ptr)

    def warm_source(self, gpu: Gpu) -> WarmSource:
        return WarmSource(
            shape="{x}.shape",
            strides="element_strides({x})",
            kind=("{x}.dtype", "{x}.data.device_id"),
            address="{x}.data.ptr",
            unfit="",
            stream="cupy_stream(array_gpu)",
            empty="new_array({shape}, {dtype}, array_gpu)[0]",
            wrote="",
            names={"new_array": self.empty, "array_gpu": gpu, "cupy_stream": self.stream, "element_strides": _in_items},
        )


class _Torch(Framework):
    rank = 4

    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        self._dtypes = {getattr(torch, name): dtype for name, dtype in dtypes.BY_NAME.items() if hasattr(torch, name)}
        if hasattr(torch, "float4_e2m1fn_x2"):  # two elements a byte, which `rr.packed` takes apart
            self._dtypes[torch.float4_e2m1fn_x2] = dtypes.uint8

    def view(self, array: Any, label: str) -> View:
        torch = self._torch
        if torch._C._get_tracing_state():
            cause = f"{label} is being traced by `torch.jit.trace`, which would take a kernel's result for a constant."
            raise TypeError(describe(cause, fix="use `torch.compile` or `torch.export`"))
        if array.dtype not in self._dtypes:
            raise unsupported_dtype(label, array.dtype)
        if not (array.is_cuda or array.is_cpu):
            fix = "move it to a GPU or the CPU, or compile with `rr.spec(x.shape, x.dtype)`"
            raise DeviceError.at(f"{label} is on {array.device}, where kernels cannot run.", fix=fix)
        if array.layout is not torch.strided or array.is_nested or array.is_neg():
            cause = f"{label} is not a plain strided tensor."
            raise TypeError(describe(cause, fix="pass `.to_dense()` of a sparse tensor, or `.resolve_neg()` of a view"))
        try:
            address = array.data_ptr()
        except RuntimeError:
            address = 0
        if not address and array.numel():
            raise TypeError(describe(f"{label} has no memory of its own, as under `torch.vmap` or `torch.export`."))
        dtype = self._dtypes[array.dtype]
        if address % dtype.itemsize:
            raise misaligned(label, dtype.itemsize)
        gpu = _gpu_of_framework(torch.version.hip, array.get_device()) if array.is_cuda else None
        return View(address, tuple(array.shape), array.stride(), dtype, gpu, True, array)

    def admit(self, array: Any, label: str) -> None:
        if is_torch_recording():
            cause = f"{label} is used while torch records a graph, which would take the result for a constant."
            raise TypeError(describe(cause, fix="call the kernel itself, with every tensor as an argument"))
        refuse_gradient(array, label)

    def used(self, operand: Operand, written: bool) -> None:
        if written:  # so that autograd notices if a backward pass needed the old values
            self._torch.autograd.graph.increment_version(operand.array)

    def adopt(self, array: Array) -> Any:
        if array._view.gpu:
            return self._torch.from_dlpack(array)
        bits = array._view.owner.view(dtypes.SIGNED_OF_SIZE[array.dtype.itemsize])  # torch knows no ml_dtypes
        return self._torch.from_numpy(bits).view(self.own_dtype(array.dtype))

    def empty(self, shape: tuple[int, ...], dtype: dtypes.DType, gpu: Gpu) -> tuple[Any, int]:
        tensor = self._torch.empty(shape, dtype=self.own_dtype(dtype), device=self._torch.device("cuda", gpu.ordinal))
        return tensor, tensor.data_ptr()

    def finish(self, array: Any) -> Any:
        return array

    def stream(self, gpu: Gpu) -> int:
        return int(self._torch.cuda.current_stream(gpu.ordinal).cuda_stream)

    def own_dtype(self, dtype: dtypes.DType) -> Any:
        if not hasattr(self._torch, dtype.name):
            fix = "assign it to `rr.packed` bytes and return those, or cast it"
            raise TypeError(describe(f"The kernel returns {dtype}, which torch does not have.", fix=fix))
        return getattr(self._torch, dtype.name)

    def warm_source(self, gpu: Gpu) -> WarmSource:
        torch = self._torch
        names = {
            "raw_stream": getattr(torch._C, "_cuda_getCurrentRawStream", lambda ordinal: self.stream(gpu)),
            "grad_enabled": torch.is_grad_enabled,
            "dispatch_modes": torch._C._len_torch_dispatch_stack,
            "early_modes": torch._ops._len_torch_dispatch_stack_pre_dispatch,
            "jit_tracer": torch._C._get_tracing_state,
            "forward_ad": torch.autograd.forward_ad,
            "increment_version": torch._C._increment_version,
            "new_tensor": torch.empty,
            "tensor_device": torch.device("cuda", gpu.ordinal),
        }
        # What torch.compile's own code checks and allocates with. They are private, so we can do without them.
        guards: Any = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
        empty = "new_tensor({shape}, dtype={dtype}, device=tensor_device)"
        if gpu.is_alone and hasattr(guards, "_empty_strided_cuda"):
            empty, names["new_tensor"] = "new_tensor({shape}, {strides}, {dtype})", guards._empty_strided_cuda

        def recogniser(*tensors: Any) -> Any:
            sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
            return guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check

        return WarmSource(
            shape="{x}.shape",
            strides="{x}.stride()",
            kind=("{x}.dtype", "{x}.device"),
            address="{x}.data_ptr()",
            unfit="{x}.requires_grad and grad_enabled() or {x}.is_neg()",
            stream=f"raw_stream({gpu.ordinal})",
            empty=empty,
            wrote="increment_version({x})",
            names=names,
            # The recogniser compares the thread's dispatch keys, but overlooks the dispatch modes of torch's tracers.
            modes=("grad_enabled()", "forward_ad._current_level", "dispatch_modes()"),
            watched="forward_ad._current_level >= 0 or dispatch_modes() or early_modes() or jit_tracer()",
            recogniser=recogniser if hasattr(guards, "TensorGuards") else None,
        )


def is_torch_recording() -> bool:
    """Whether `make_fx`, `torch.export` or `torch.compile` is following what is done to tensors, even to real ones."""
    torch = sys.modules["torch"]
    keys, mode_of = torch._C._TorchDispatchModeKey, torch._C._get_dispatch_mode
    return bool(mode_of(keys.PROXY) or mode_of(keys.FAKE) or torch._ops._get_dispatch_mode_pre_dispatch(keys.PROXY))


def refuse_gradient(tensor: Any, label: str) -> None:
    torch = sys.modules["torch"]
    is_dual = torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    if is_dual or (tensor.requires_grad and torch.is_grad_enabled()):
        fix = "attach a backward function with `with_backward`, pass `.detach()`, or call under `torch.no_grad()`"
        raise ValueError(describe(f"{label} requires a gradient, which autograd cannot take of a kernel.", fix=fix))


def _gpu_of_framework(is_hip: object, ordinal: int) -> Gpu:
    gpu = devices.gpu("hip" if is_hip else "cuda", ordinal)
    gpu.expect_foreign_streams()
    return gpu


NUMPY = _NumPy()
_by_type: dict[type, Framework] = {np.ndarray: NUMPY, Array: _Ours()}


def framework_of(value: Any) -> Framework | None:
    """None for what is not an array."""
    kind = type(value)
    if kind not in _by_type:
        if isinstance(value, np.ndarray):
            _by_type[kind] = NUMPY
        elif "torch" in sys.modules and isinstance(value, tensor := sys.modules["torch"].Tensor):
            _by_type[kind] = _by_type.setdefault(tensor, _Torch())
        elif "cupy" in sys.modules and isinstance(value, base := sys.modules["cupy"].ndarray):
            _by_type[kind] = _by_type.setdefault(base, _CuPy())
        elif hasattr(kind, "__dlpack__") and not isinstance(value, np.generic):  # which has it from NumPy 2.6
            _by_type[kind] = _Foreign(kind)
    return _by_type.get(kind)


def operand_of(value: Any, label: str, is_captured: bool = False) -> Operand | None:
    framework = framework_of(value)
    return Operand(label, value, framework, framework.view(value, label), is_captured) if framework else None


def asarray(x: Any, dtype: Any = None) -> Array:
    """An `rr.Array` on the device in force. What already lives there is shared, and anything else is copied."""
    operand = None if isinstance(x, np.ndarray) else operand_of(x, "The array")
    device = devices.requested() or (operand and operand.home) or devices.default()
    if operand:
        view = operand.view
        operand.framework.admit(x, operand.label)
        stream = operand.framework.stream(view.gpu) if view.gpu else DEFAULT_STREAM
        if operand.home == device and (dtype is None or np.dtype(dtype) == view.dtype):
            if isinstance(x, Array):
                return x
            if view.gpu:
                view.gpu.order(stream, DEFAULT_STREAM)
                view = view._replace(owner=Loan(view.gpu, view.owner))
            return Array(view, device)
        x = staging.fetch(view, stream)
    array = np.asarray(x, dtype)
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype not in dtypes.SUPPORTED:
        raise unsupported_dtype("The array", array.dtype)
    return arrays.copy_to(array, device)
