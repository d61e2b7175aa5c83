"""The one table of element types. It is kept out of `dtypes`, so that reading a manifest needs no NumPy."""

from types import MappingProxyType
from typing import NamedTuple


class Element(NamedTuple):
    bytes: int
    abi_code: int  # its `tc_dtype` in tc_model.h
    file_code: str  # its name in a .safetensors file
    stand_in: str = ""  # if NumPy lacks the type: the one of NumPy's that holds its values exactly


# By PyTorch's names.
ELEMENTS = MappingProxyType(
    {
        "bool": Element(1, 1, "BOOL"),
        "uint8": Element(1, 2, "U8"),
        "uint16": Element(2, 3, "U16"),
        "uint32": Element(4, 4, "U32"),
        "uint64": Element(8, 5, "U64"),
        "int8": Element(1, 6, "I8"),
        "int16": Element(2, 7, "I16"),
        "int32": Element(4, 8, "I32"),
        "int64": Element(8, 9, "I64"),
        "float16": Element(2, 10, "F16"),
        "bfloat16": Element(2, 11, "BF16", "float32"),
        "float32": Element(4, 12, "F32"),
        "float64": Element(8, 13, "F64"),
        "complex32": Element(4, 14, "C32", "complex64"),
        "complex64": Element(8, 15, "C64"),
        "complex128": Element(16, 16, "C128"),
        "float8_e4m3fn": Element(1, 17, "F8_E4M3", "float32"),
        "float8_e5m2": Element(1, 18, "F8_E5M2", "float32"),
    }
)
ITEM_BYTES = MappingProxyType({name: element.bytes for name, element in ELEMENTS.items()})
# The floats that NumPy lacks.
NARROW_FLOATS = frozenset(name for name, element in ELEMENTS.items() if element.stand_in == "float32")
