"""The few things that a call needs from NumPy arrays and from torch tensors, behind one interface.

A caller who passes torch tensors has imported torch already. Only a DLPack tensor that NumPy refuses imports it here.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from toolchain.artifact import dtypes
from toolchain.artifact.elements import ITEM_BYTES, NARROW_FLOATS
from toolchain.errors import InputError, RunError

if TYPE_CHECKING:
    import torch

Shape = tuple[int, ...]
Array: TypeAlias = "np.ndarray | torch.Tensor"
_A = TypeVar("_A")

_HUGE_OUTPUT_BYTES = 4 << 20
_DLPACK_ERRORS = (AttributeError, BufferError, RuntimeError, TypeError, ValueError)


class Layout(NamedTuple):
    dtype: str
    shape: Shape
    strides: Shape  # in elements

    @property
    def span(self) -> int:
        """The bytes from the first element to the end of the last."""
        reach = 1 + sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides))
        return 0 if 0 in self.shape else reach * ITEM_BYTES[self.dtype]


class ArrayKind(Protocol[_A]):
    """The operations on one kind of array: NumPy's, or torch's on one device."""

    on_host: bool
    address: Callable[[_A], int]  # of the first element

    def dtype(self, array: _A, wanted: str) -> str:
        """Returns the dtype that the array counts as, for an input of dtype `wanted`."""

    def conversion(self, dtype: str) -> str:
        """Returns the text of the method call with which a user gives an array that dtype."""

    def byte_strides(self, array: _A) -> Shape: ...

    def holds_plain(self, array: _A, dtype: str) -> bool:
        """Returns whether the memory holds the values exactly as the model reads them."""

    def allocator(self, layout: Layout) -> Callable[[], _A]:
        """Returns a function that makes an uninitialised array of that layout."""

    def restride(self, flat: _A, layout: Layout) -> _A:
        """Returns a view of a one-dimensional array that has that layout."""

    def copy_in(self, array: _A, layout: Layout) -> _A:
        """Returns a copy of an input, laid out for the model."""

    def copy_back(self, array: _A, copy: _A, dtype: str) -> None:
        """Stores into an input what the model wrote to its copy."""

    def is_writable(self, array: _A) -> bool: ...

    def mark_written(self, array: _A) -> None: ...

    def converter(self, dtype: str) -> Callable[[_A], _A] | None:
        """Returns a function that turns an array from `allocator` into the caller's, or None if it needs none."""


AnyArrayKind: TypeAlias = ArrayKind[Any]  # one call may mix kinds


def numpy_address_reader(offset: int = object.__basicsize__) -> Callable[[np.ndarray], int]:
    """Returns the quickest function that gives the address of an array's data under this NumPy.

    NumPy's C structure keeps that address right after the object's header, where its macro PyArray_DATA reads it.
    `array.ctypes.data` takes six times as long, so it is used only if sample arrays show that the field has moved.
    """
    word_at = ctypes.c_size_t.from_address

    def from_structure(array: np.ndarray) -> int:
        return word_at(id(array) + offset).value

    def from_attribute(array: np.ndarray) -> int:
        return array.ctypes.data

    sample = np.empty((3, 5))
    in_place = all(from_structure(view) == from_attribute(view) for view in (sample, sample[1:, ::-1]))
    return from_structure if in_place else from_attribute


_numpy_address = numpy_address_reader()


class NumpyArrays:
    on_host = True

    def __init__(self) -> None:
        self.address: Callable[[np.ndarray], int] = _numpy_address

    def dtype(self, array: np.ndarray, wanted: str) -> str:
        if array.dtype.name == "float32" and wanted in NARROW_FLOATS:  # NumPy lacks that type, so `copy_in` rounds
            return wanted
        return array.dtype.name

    def conversion(self, dtype: str) -> str:
        return f".astype({dtypes.numpy_dtype(dtype).name!r})"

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
        if layout.dtype in NARROW_FLOATS:
            array = dtypes.narrowed(array, layout.dtype)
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
    """Tensors on one device.

    Two private functions of PyTorch save microseconds on every call. An artifact outlives the release that built it,
    so where one is missing, its public equivalent is used.
    """

    def __init__(self, device: torch.device | str) -> None:
        import torch

        self.device = torch.device(device)
        self.on_host = self.device.type == "cpu"
        self.address: Callable[[torch.Tensor], int] = torch.Tensor.data_ptr
        self._increment_version = torch.autograd.graph.increment_version

    def stream_getter(self) -> Callable[[], int]:
        """Returns a function that gives the handle of torch's current stream on this GPU."""
        import torch

        if raw_stream := getattr(torch._C, "_cuda_getCurrentRawStream", None):
            return functools.partial(raw_stream, self.device.index)
        return lambda: torch.cuda.current_stream(self.device).cuda_stream

    def dtype(self, array: torch.Tensor, wanted: str) -> str:
        return str(array.dtype).removeprefix("torch.")

    def conversion(self, dtype: str) -> str:
        return f".to(torch.{dtype})"

    def byte_strides(self, array: torch.Tensor) -> Shape:
        return tuple(stride * array.element_size() for stride in array.stride())

    def holds_plain(self, array: torch.Tensor, dtype: str) -> bool:
        return not (array.is_conj() or array.is_neg())

    def allocator(self, layout: Layout) -> Callable[[], torch.Tensor]:
        import torch

        dtype = getattr(torch, layout.dtype)
        public = functools.partial(torch.empty_strided, layout.shape, layout.strides, dtype=dtype, device=self.device)
        if self.on_host and layout.span >= _HUGE_OUTPUT_BYTES:
            return _with_huge_pages(public, layout.span)
        if (direct := direct_allocator(self.device.type)) is None:
            return public
        allocate = functools.partial(direct, layout.shape, layout.strides, dtype)
        if self.on_host:
            return allocate
        current_gpu, own_gpu = torch.cuda.current_device, self.device.index
        return lambda: allocate() if current_gpu() == own_gpu else public()

    def restride(self, flat: torch.Tensor, layout: Layout) -> torch.Tensor:
        if layout.span > flat.nbytes:
            raise RunError(f"an output of shape {list(layout.shape)} exceeds the bound that the model was built with")
        return flat.as_strided(layout.shape, layout.strides)

    def copy_in(self, array: torch.Tensor, layout: Layout) -> torch.Tensor:
        return self.allocator(layout)().copy_(array.detach())

    def copy_back(self, array: torch.Tensor, copy: torch.Tensor, dtype: str) -> None:
        array.data.copy_(copy)

    def is_writable(self, array: torch.Tensor) -> bool:
        return True

    def mark_written(self, array: torch.Tensor) -> None:
        """Lets autograd notice that a tensor it saved has changed."""
        if not array.is_inference():
            self._increment_version(array)

    def converter(self, dtype: str) -> None:
        return None


def direct_allocator(device_type: str) -> Callable[[Shape, Shape, torch.dtype], torch.Tensor] | None:
    """Returns PyTorch's `empty_strided` without the dispatcher, if it has one. It allocates on the current GPU."""
    import torch

    guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
    return getattr(guards, f"_empty_strided_{device_type}", None)


def _with_huge_pages(allocate: Callable[[], torch.Tensor], size: int) -> Callable[[], torch.Tensor]:
    """Fresh memory costs a fault per page, so this asks for huge pages, as NumPy does for its own arrays."""
    madvise, length = ctypes.CDLL(None).madvise, ctypes.c_size_t(size - mmap.PAGESIZE)

    def allocate_huge() -> torch.Tensor:
        tensor = allocate()
        first_whole_page = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
        madvise(ctypes.c_void_p(first_whole_page), length, mmap.MADV_HUGEPAGE)
        return tensor

    return allocate_huge


def as_array(value: object, name: str) -> Array:
    """Returns a dense torch tensor or a plain NumPy array that shares the value's memory."""
    if isinstance(value, np.ndarray | np.generic):
        if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):  # it is slow to import
            raise InputError(f"input {name!r} is a masked array, and the model would ignore its mask: use .filled()")
        return np.asarray(value)
    loaded_torch = sys.modules.get("torch")
    if loaded_torch is None or not isinstance(value, loaded_torch.Tensor):
        return _from_dlpack(value, name)
    if value.layout is not loaded_torch.strided or value.is_nested:
        raise InputError(f"input {name!r} is a sparse or nested tensor, but the model takes a dense one")
    return value


def _from_dlpack(value: Any, name: str) -> Array:
    """Host memory goes through NumPy. A GPU's needs torch, as do the dtypes and bare capsules that NumPy refuses."""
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


def share_memory(a: Array, a_kind: AnyArrayKind, b: Array, b_kind: AnyArrayKind) -> bool:
    """Returns whether two arrays have an element in common. Their memory is not touched, so it may be a GPU's."""

    def outline(array: Array, kind: AnyArrayKind) -> np.ndarray:
        interface = {
            "shape": tuple(array.shape),
            "strides": kind.byte_strides(array),
            "typestr": f"|V{array.itemsize}",
            "data": (kind.address(array), True),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    if a_kind.on_host != b_kind.on_host or 0 in a.shape or 0 in b.shape:
        return False
    try:
        return np.shares_memory(outline(a, a_kind), outline(b, b_kind), max_work=100_000)  # type: ignore[arg-type,unused-ignore]
    except np.exceptions.TooHardError:
        return True


def _row_major(shape: Shape) -> Shape:
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= extent
    return tuple(reversed(strides))
