"""PyTorch's element types in NumPy. NumPy has no bfloat16: it comes from ml_dtypes, or else float32 stands in."""

import numpy as np


def storage_dtype(name: str) -> np.dtype:
    """Returns a NumPy type that holds the same bits."""
    return np.dtype({"bfloat16": "uint16", "complex32": "uint32"}.get(name, name))


def from_storage(array: np.ndarray, name: str) -> np.ndarray:
    """Converts an array of `storage_dtype(name)`, exactly, to the nearest type that NumPy can compute with."""
    if name == "complex32":
        halves = array[..., None].copy().view(np.float16)
        return halves.astype(np.float32).view(np.complex64)[..., 0]
    if name != "bfloat16":
        return array
    try:
        import ml_dtypes
    except ImportError:
        return widen_bfloat16(array)
    return array.view(ml_dtypes.bfloat16)


def widen_bfloat16(array: np.ndarray) -> np.ndarray:
    bits = array.view(np.uint16).astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)


def round_to_bfloat16(array: np.ndarray) -> np.ndarray:
    """Returns the bits of the nearest bfloat16 to each float32, ties to even."""
    bits = array.astype(np.float32).view(np.uint32).astype(np.int64)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(array), 0x7FC0, rounded).astype(np.uint16)
