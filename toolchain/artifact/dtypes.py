"""PyTorch's element types in NumPy. It has no bfloat16 or float8: they come from ml_dtypes, or float32 stands in."""

from functools import cache

import numpy as np

from toolchain.artifact.elements import ELEMENTS, NARROW_FLOATS

_FLOAT8_NAN = 0x7F


def storage_dtype(name: str) -> np.dtype:
    """Returns a NumPy type that holds the same bits."""
    element = ELEMENTS[name]
    return np.dtype(f"uint{8 * element.bytes}" if element.stand_in else name)


def numpy_dtype(name: str) -> np.dtype:
    """Returns NumPy's dtype of that name, or the wider one that replaces a dtype that NumPy lacks."""
    return np.dtype(ELEMENTS[name].stand_in or name)


def from_storage(array: np.ndarray, name: str) -> np.ndarray:
    """Converts an array of `storage_dtype(name)`, exactly, to the nearest type that NumPy can compute with."""
    if name == "complex32":
        halves = array[..., None].copy().view(np.float16)
        return halves.astype(np.float32).view(np.complex64)[..., 0]
    if name not in NARROW_FLOATS:
        return array
    try:
        import ml_dtypes
    except ImportError:
        return _widened(array, name)
    return array.view(getattr(ml_dtypes, name))


def plain(array: np.ndarray) -> np.ndarray:
    """Returns an array of one of ml_dtypes' floats as float32, which is exact, and any other as it is."""
    return _widened(array, array.dtype.name) if array.dtype.name in NARROW_FLOATS else array


def narrowed(array: np.ndarray, name: str) -> np.ndarray:
    """Returns the bits of the nearest value of one of the `NARROW_FLOATS` to each element, ties to even."""
    if array.dtype.name == name:
        return array.view(storage_dtype(name))
    wide = array.astype(np.float32)
    return _round_to_bfloat16(wide) if name == "bfloat16" else _round_to_float8(wide, name)


def holds_exactly(name: str, array: np.ndarray) -> bool:
    """Whether each element of a float32 array is a value of that one of the `NARROW_FLOATS`."""
    return np.array_equal(_widened(narrowed(array, name), name), array, equal_nan=True)


def _widened(array: np.ndarray, name: str) -> np.ndarray:
    bits = array.view(storage_dtype(name))
    if name != "bfloat16":
        return np.asarray(_float8_values(name)[bits])
    words = bits.astype(np.uint32)
    words <<= 16
    return words.view(np.float32)


def _round_to_bfloat16(array: np.ndarray) -> np.ndarray:
    bits = array.view(np.uint32).astype(np.int64)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(array), 0x7FC0, rounded).astype(np.uint16)


@cache
def _float8_values(name: str) -> np.ndarray:
    """Returns the value of each of the 256 codes. Each is read as the float16 with the same fields."""
    codes = np.arange(128, dtype=np.uint16)
    if name == "float8_e5m2":
        values = np.where(codes > 0x7C, 0x7E00, codes << 8).astype(np.uint16).view(np.float16).astype(np.float32)
    else:
        values = (codes << 7).view(np.float16).astype(np.float32) * 256  # the exponents' biases differ by 8
        values[_FLOAT8_NAN] = np.nan
    return np.concatenate([values, -values])


def _round_to_float8(array: np.ndarray, name: str) -> np.ndarray:
    """A magnitude beyond the range becomes infinity, or the largest value if the type has no infinity."""
    steps = _float8_values(name)[:128]
    steps = np.minimum(steps[~np.isnan(steps)], 2**16)  # infinity rounds as if it were the next power of two
    midpoints, magnitudes = (steps[:-1] + steps[1:]) / 2, np.abs(array)
    down, up = np.searchsorted(midpoints, magnitudes, "left"), np.searchsorted(midpoints, magnitudes, "right")
    codes = np.where(np.isnan(array), _FLOAT8_NAN, np.where(down % 2 == 0, down, up))
    return np.where(np.signbit(array), codes | 0x80, codes).astype(np.uint8)
