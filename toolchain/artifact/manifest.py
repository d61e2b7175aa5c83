"""manifest.json: what an artifact holds and how to call it. Later releases only add fields, or raise the version."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any, TypeVar

import orjson

from toolchain.errors import ArtifactError

FORMAT_VERSION = 1

Size = int | str  # a string is a formula of the symbols, in Python's syntax
Tree = dict[str, Any]  # the structure of an argument or a result; docs/artifact.md lists the kinds


@dataclass(frozen=True)
class Port:
    name: str
    dtype: str  # PyTorch's name: "float32"
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    mutated: bool
    optional: bool = False  # a call may leave it out; such inputs and outputs come last
    default: int = 0  # the value of every element of an optional input that is left out


@dataclass(frozen=True)
class Symbol:
    """A size that varies from call to call."""

    name: str
    min: int | None
    max: int | None
    example: int  # the value at which the manifest's counts were taken
    from_data: bool  # the input shapes do not decide it


@dataclass(frozen=True)
class Launch:
    key: str
    name: str
    handle: int
    kind: str  # the kernel's kind, or "fallback"
    modules: tuple[str, ...]  # empty at provenance level 0
    flops: int  # at the symbols' example values, like `bytes` and `grid`
    bytes: int
    grid: tuple[int, ...]  # empty on the CPU
    after: tuple[int, ...]  # the handles that it must wait for
    refusals: tuple[str, ...]  # why its work did not join an earlier launch


@dataclass(frozen=True)
class Kernel:
    name: str
    language: str  # "cpp" or "triton"
    source: str | None  # the member that holds it; None at provenance level 0
    details: Mapping[str, int | str]  # on CUDA: block, registers, shared memory and so on


@dataclass(frozen=True)
class Manifest:
    format_version: int
    abi_version: int
    producer: Mapping[str, str]  # the versions of toolchain and torch, and for CUDA of triton and ptxas
    device: str
    arch: str
    machine: str  # the host that the library is for: "x86_64", "aarch64"
    tf32: bool
    provenance: int
    needs_pytorch: bool
    fallback_ops: tuple[str, ...]
    symbols: tuple[Symbol, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    positional: tuple[tuple[str, Tree], ...]
    keywords: tuple[tuple[str, Tree], ...]
    result: Tree
    arena_bytes: int  # at the symbols' example values
    arena_formula: Size
    weight_bytes: int
    state_bytes: int
    launches: tuple[Launch, ...]  # by handle
    kernels: tuple[Kernel, ...]
    build_id: str | None = None  # shared with the trace folder and the profiles of this build
    math: str = "precise"  # or "fast"
    quantize: str | None = None  # or "int8"
    cuda_driver: str | None = None  # the oldest CUDA release whose driver runs it, such as "13.0"

    def kernel(self, name: str) -> Kernel | None:
        """The kernel of that name. A fallback has none."""
        return next((kernel for kernel in self.kernels if kernel.name == name), None)

    def to_json(self) -> bytes:
        return orjson.dumps(self)

    @staticmethod
    def from_json(text: bytes) -> "Manifest":
        try:
            data = orjson.loads(text)
            version = data["format_version"]
            if version > FORMAT_VERSION:
                raise ArtifactError(
                    f"it has format version {version}, and this tc reads up to {FORMAT_VERSION}: upgrade tc"
                )
            tables = {"symbols": Symbol, "inputs": Port, "outputs": Port, "launches": Launch, "kernels": Kernel}
            for name, kind in tables.items():
                data[name] = [_record(kind, item) for item in data[name]]
            for name in ("positional", "keywords"):
                data[name] = [tuple(pair) for pair in data[name]]
            return _record(Manifest, data)
        except KeyError as error:
            raise ArtifactError(f"its manifest lacks the field {error}") from error
        except (ValueError, TypeError) as error:
            raise ArtifactError(f"its manifest is malformed: {error}") from error


_Record = TypeVar("_Record")


def _record(kind: type[_Record], data: Mapping[str, Any]) -> _Record:
    """Fields that this release does not know are passed over, and those that an earlier one lacked get defaults."""
    known = fields(kind)  # type: ignore[arg-type]
    values = {field.name: data[field.name] for field in known if field.name in data or field.default is MISSING}
    return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in values.items()})
