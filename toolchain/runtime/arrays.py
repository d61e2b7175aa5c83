"""The few things that a call needs from NumPy arrays and from torch tensors, behind one interface.

A caller who passes torch tensors has imported torch already. Only a DLPack tensor that NumPy refuses imports it here.
"""

import ctypes
import functools
import mmap
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy as np

from toolchain.artifact import dtypes
from toolchain.artifact.elements import ITEM_BYTES
from toolchain.errors import InputError, RunError

Shape = tuple[int, ...]

_HUGE_OUTPUT_BYTES = 4 << 20
_OBJECT_HEADER_BYTES = object.__basicsize__
_DLPACK_ERRORS = (AttributeError, BufferError, RuntimeError, TypeError, ValueError)
_word_at = ctypes.c_size_t.from_address


class Layout(NamedTuple):
    dtype: str
    shape: Shape
    strides: Shape  # in elements

    @property
    def span(self) -> int:
        """Bytes from the first element to the end of the last."""
        reach = 1 + sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides))
        return 0 if 0 in self.shape else reach * ITEM_BYTES[self.dtype]


class Arrays(Protocol):
    on_host: bool
    address: Callable[[Any], int]

    def dtype(self, array: Any, wanted: str) -> str:
        """The dtype that the array counts as, for an input of dtype `wanted`."""

    def conversion(self, dtype: str) -> str:
        """The method call with which a user gives an array that dtype."""

    def byte_strides(self, array: Any) -> Shape: ...

    def holds_plain(self, array: Any, dtype: str) -> bool:
        """Whether the memory holds the values exactly as the model reads them."""

    def allocator(self, layout: Layout) -> Callable[[], Any]: ...

    def restride(self, flat: Any, layout: Layout) -> Any: ...

    def copy_in(self, array: Any, layout: Layout) -> Any:
        """A copy of an input, laid out for the model."""

    def copy_back(self, array: Any, copy: Any, dtype: str) -> None: ...

    def is_writable(self, array: Any) -> bool: ...

    def mark_written(self, array: Any) -> None: ...

    def converter(self, dtype: str) -> Callable[[Any], Any] | None:
        """What turns an array from `allocator` into the one that the caller gets, if it is not that already."""


def numpy_dtype(name: str) -> np.dtype:
    """NumPy's dtype of that name, or the wider one that stands in for a dtype that NumPy lacks."""
    return np.dtype({"bfloat16": "float32", "complex32": "complex64"}.get(name, name))


def _numpy_address(array: np.ndarray) -> int:
    """What NumPy's C macro PyArray_DATA reads. `array.ctypes.data` takes ten times as long."""
    return _word_at(id(array) + _OBJECT_HEADER_BYTES).value


class NumpyArrays:
    on_host = True

    def __init__(self) -> None:
        self.address: Callable[[Any], int] = _numpy_address

    def dtype(self, array: np.ndarray, wanted: str) -> str:
        stands_in = (array.dtype.name, wanted) == ("float32", "bfloat16")
        return wanted if stands_in else array.dtype.name

    def conversion(self, dtype: str) -> str:
        return f".astype({numpy_dtype(dtype).name!r})"

    def byte_strides(self, array: np.ndarray) -> Shape:
        return array.strides

    def holds_plain(self, array: np.ndarray, dtype: str) -> bool:
        return array.dtype.name == dtype and array.dtype.isnative

    def allocator(self, layout: Layout) -> Callable[[], np.ndarray]:
        dtype = dtypes.storage_dtype(layout.dtype)
        if layout.strides == _row_major(layout.shape):
            return functools.partial(np.empty, layout.shape, dtype)
        count = layout.span // dtype.itemsize
        return lambda: self.restride(np.empty(count, dtype), layout)

    def restride(self, flat: np.ndarray, layout: Layout) -> np.ndarray:
        if 0 in layout.shape:
            return np.empty(layout.shape, flat.dtype)
        return np.ndarray(layout.shape, flat.dtype, flat, 0, [stride * flat.itemsize for stride in layout.strides])

    def copy_in(self, array: np.ndarray, layout: Layout) -> np.ndarray:
        if layout.dtype == "bfloat16":
            array = array.view(np.uint16) if array.dtype.name == "bfloat16" else dtypes.round_to_bfloat16(array)
        copy = self.allocator(layout)()
        copy[...] = array
        return copy

    def copy_back(self, array: np.ndarray, copy: np.ndarray, dtype: str) -> None:
        array[...] = dtypes.from_storage(copy, dtype)

    def is_writable(self, array: np.ndarray) -> bool:
        return array.flags.writeable

    def mark_written(self, array: np.ndarray) -> None:
        """NumPy keeps no version counter."""

    def converter(self, dtype: str) -> Callable[[np.ndarray], np.ndarray] | None:
        return None if dtypes.storage_dtype(dtype).name == dtype else functools.partial(dtypes.from_storage, name=dtype)


class TorchArrays:
    """Tensors on one device."""

    def __init__(self, device: Any) -> None:
        self._torch = sys.modules["torch"]
        self.device = self._torch.device(device)
        self.on_host = self.device.type == "cpu"
        self.address: Callable[[Any], int] = self._torch.Tensor.data_ptr

    def stream_getter(self) -> Callable[[], int]:
        """Gives the handle of torch's current stream. The public way takes several microseconds, so it comes second."""
        if raw := getattr(self._torch._C, "_cuda_getCurrentRawStream", None):
            return functools.partial(raw, self.device.index)
        return lambda: self._torch.cuda.current_stream(self.device).cuda_stream

    def dtype(self, array: Any, wanted: str) -> str:
        return str(array.dtype).removeprefix("torch.")

    def conversion(self, dtype: str) -> str:
        return f".to(torch.{dtype})"

    def byte_strides(self, array: Any) -> Shape:
        return tuple(stride * array.element_size() for stride in array.stride())

    def holds_plain(self, array: Any, dtype: str) -> bool:
        return not (array.is_conj() or array.is_neg())

    def allocator(self, layout: Layout) -> Callable[[], Any]:
        dtype = getattr(self._torch, layout.dtype)
        make = functools.partial(
            self._torch.empty_strided, layout.shape, layout.strides, dtype=dtype, device=self.device
        )
        if not self.on_host or layout.span < _HUGE_OUTPUT_BYTES:
            return make
        madvise, length = ctypes.CDLL(None).madvise, ctypes.c_size_t(layout.span - mmap.PAGESIZE)

        def make_huge() -> Any:
            """Fresh memory costs a fault per page, so ask for huge pages, as NumPy does for its own arrays."""
            tensor = make()
            madvise(ctypes.c_void_p(-(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE), length, mmap.MADV_HUGEPAGE)
            return tensor

        return make_huge

    def restride(self, flat: Any, layout: Layout) -> Any:
        if layout.span > flat.nbytes:
            raise RunError(f"an output of shape {list(layout.shape)} exceeds the bound that the model was built with")
        return flat.as_strided(layout.shape, layout.strides)

    def copy_in(self, array: Any, layout: Layout) -> Any:
        return self.allocator(layout)().copy_(array.detach())

    def copy_back(self, array: Any, copy: Any, dtype: str) -> None:
        array.data.copy_(copy)

    def is_writable(self, array: Any) -> bool:
        return True

    def mark_written(self, array: Any) -> None:
        """Lets autograd notice that a tensor it saved has changed."""
        if not array.is_inference():
            self._torch.autograd.graph.increment_version(array)

    def converter(self, dtype: str) -> None:
        return None


def as_array(value: Any, name: str) -> Any:
    """A dense torch tensor or a plain NumPy array, sharing the value's memory."""
    if isinstance(value, np.ndarray | np.generic):
        if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):  # it is slow to import
            raise InputError(f"input {name!r} is a masked array, and the model would ignore its mask: use .filled()")
        return np.asarray(value)
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return _from_dlpack(value, name)
    if value.layout is not torch.strided or value.is_nested:
        raise InputError(f"input {name!r} is a sparse or nested tensor, but the model takes a dense one")
    return value


def _from_dlpack(value: Any, name: str) -> Any:
    """Host memory goes through NumPy. A GPU's needs torch, as do bfloat16 and a bare capsule, which NumPy refuses."""
    kind = type(value).__name__
    if not hasattr(value, "__dlpack__") and kind != "PyCapsule":
        raise InputError(f"input {name!r} must be a torch tensor, a NumPy array or a DLPack tensor, not {kind}")
    try:
        return np.from_dlpack(value)
    except _DLPACK_ERRORS as error:
        refusal = str(error)
    try:
        import torch

        return torch.from_dlpack(value)
    except ImportError:
        raise InputError(f"NumPy cannot take input {name!r} by DLPack ({refusal}): install torch") from None
    except _DLPACK_ERRORS as error:
        raise InputError(f"input {name!r}, a {kind}, cannot be taken by DLPack: {error}") from error


def share_memory(a: Any, a_arrays: Arrays, b: Any, b_arrays: Arrays) -> bool:
    """Whether two arrays have an element in common. Their memory is not touched, so it may be a GPU's."""

    def outline(array: Any, arrays: Arrays) -> np.ndarray:
        interface = {
            "shape": tuple(array.shape),
            "strides": arrays.byte_strides(array),
            "typestr": f"|V{array.itemsize}",
            "data": (arrays.address(array), True),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    if a_arrays.on_host != b_arrays.on_host or 0 in a.shape or 0 in b.shape:
        return False
    try:
        return np.shares_memory(outline(a, a_arrays), outline(b, b_arrays), max_work=100_000)  # type: ignore[arg-type,unused-ignore]
    except np.exceptions.TooHardError:
        return True


def _row_major(shape: Shape) -> Shape:
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= extent
    return tuple(reversed(strides))
