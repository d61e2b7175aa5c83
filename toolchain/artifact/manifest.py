"""manifest.json: what an artifact holds and how to call it. Later releases only add fields, or raise the version."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

import msgspec
from msgspec.structs import replace

from toolchain.errors import ArtifactError
from toolchain.trace.record.formulas import Size
from toolchain.trace.record.json_io import (
    Count,
    Handle,
    MissingFieldError,
    NewerVersionError,
    Quantity,
    decode_versioned,
)
from toolchain.trace.record.launch import Launch

FORMAT_VERSION = 1

TREE_KINDS = ("tensor", "scalar", "constant", "tuple", "list", "dict", "namedtuple", "object")

DEFAULT_FUNCTION = "forward"
RANDOM_STATE = "_random"  # the state of a model that draws random numbers: its seed, and how many streams it has used
_SIGNATURE_FIELDS = ("symbols", "inputs", "outputs", "positional", "keywords", "result", "arena_bytes", "arena_formula")

PlainValue = None | bool | int | float | str
# Any string decodes, so that `validation` can advise an upgrade for a kind that a later release added.
_TreeKind = Annotated[str, msgspec.Meta(extra_json_schema={"enum": list(TREE_KINDS)})]
_Device = Annotated[str, msgspec.Meta(extra_json_schema={"enum": ["cpu", "cuda"]})]
_Language = Annotated[str, msgspec.Meta(extra_json_schema={"enum": ["cpp", "triton"]})]


class Tree(TypedDict):
    """The structure of an argument or a result. Its kind decides which other fields it has."""

    kind: _TreeKind
    index: NotRequired[Count]  # of a tensor or a scalar: which input or output it is
    value: NotRequired[PlainValue]  # of a constant
    float: NotRequired[Literal["inf", "-inf", "nan"]]  # of a constant for which JSON has no number
    type: NotRequired[str]  # of a named tuple or an object: "module:Name"
    keys: NotRequired[list[PlainValue | list[Any]]]  # one for each item; a key that is a tuple is stored as a list
    items: NotRequired[list["Tree"]]


class Port(msgspec.Struct, frozen=True):
    """An input or an output of the model."""

    name: str
    dtype: str  # PyTorch's name: "float32"
    shape: tuple[Size, ...]  # a string is a formula of the dynamic sizes
    strides: tuple[Size, ...]  # in elements
    mutated: bool
    optional: bool = False  # a call may leave it out; such inputs and outputs come last
    default: int = 0  # the value of every element of an optional input that is left out


class Symbol(msgspec.Struct, frozen=True):
    """A dynamic size: one that varies from call to call."""

    name: str
    min: int | None
    max: int | None
    example: int  # the value at which the manifest's counts were taken
    from_data: bool  # the input shapes do not decide it


class Kernel(msgspec.Struct, frozen=True):
    """Generated code, which one or more launches run."""

    name: str
    language: _Language
    source: str | None  # the member that holds it; null at provenance level 0
    details: dict[str, int | str]  # on CUDA: block, registers, shared memory and so on


class Function(msgspec.Struct, frozen=True):
    """One way to call the model. Its fields mean what the manifest's of the same names do."""

    name: str
    symbols: tuple[Symbol, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    positional: tuple[tuple[str, Tree], ...]
    keywords: tuple[tuple[str, Tree], ...]
    result: Tree
    arena_bytes: Count
    arena_formula: Size
    first_handle: Handle
    launch_count: Count

    @property
    def handles(self) -> range:
        return range(self.first_handle, self.first_handle + self.launch_count)

    def signature(self) -> dict[str, Any]:
        """Returns the fields that the manifest has too."""
        return {name: getattr(self, name) for name in _SIGNATURE_FIELDS}


class StateBuffer(msgspec.Struct, frozen=True):
    """A buffer of the module that calls write."""

    name: str
    dtype: str
    shape: tuple[Count, ...]


class Speech(msgspec.Struct, frozen=True):
    """The sound that a model transcribes."""

    rate: Handle  # samples a second
    samples: Handle  # the length that `encode` takes; shorter sound is padded with zeros
    languages: tuple[Count, ...]  # if any, the second start token is whichever of these the model finds likeliest
    earlier_text_token: Count | None  # marks text that came before the sound


class Generation(msgspec.Struct, frozen=True):
    """What a caller needs to know to drive the functions of an artifact that generates."""

    context: Handle  # the most tokens that the cache holds for a sequence
    batch: Handle
    vocabulary: Handle
    stop_tokens: tuple[int, ...]
    last_token: int | None  # replaces the last token of a text that is cut short
    start_tokens: tuple[Count, ...]  # the decoder's prompt, if there is an encoder
    speech: Speech | None


# The reasons for which an option keeps a layer in float.
KEPT_BY_NAME, KEPT_FOR_ERROR = "--keep-float names it", "--max-error needs it"


class FloatLayer(msgspec.Struct, frozen=True):
    """A layer that `--quantize` left as it was."""

    name: str  # as `--keep-float` takes it: its module, or its weight if the module has other layers too
    weight: str
    reason: str


class QuantizationSummary(msgspec.Struct, frozen=True):
    """What `--quantize` did. A layer is one weight, with the products and lookups that read it."""

    layers: Count
    quantized_layers: Count
    float_layers: tuple[FloatLayer, ...]  # empty at provenance level 0
    calibration_calls: Count  # 0 with no --calibrate
    max_error: Quantity | None
    error: Quantity | None  # with --max-error: the largest of any output, on the calibration inputs or the example
    error_is_measured: bool  # on the artifact, and not only simulated


class Manifest(msgspec.Struct, frozen=True):
    """What an artifact holds, and how to call it. A field with a default is missing from older artifacts.

    The signature and the arena are those of the first function, and all else is the whole artifact's.
    """

    format_version: Annotated[int, msgspec.Meta(ge=1)]
    abi_version: Count
    producer: dict[str, str]  # the versions of toolchain and torch, and for CUDA of triton and ptxas
    device: _Device
    arch: str
    machine: str  # the host that the library is for, as `uname -m` gives it
    tf32: bool
    provenance: Annotated[int, msgspec.Meta(ge=0, le=2)]  # the provenance level
    needs_pytorch: bool
    fallback_ops: tuple[str, ...]
    symbols: tuple[Symbol, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    positional: tuple[tuple[str, Tree], ...]  # the name and the structure of each positional argument
    keywords: tuple[tuple[str, Tree], ...]
    result: Tree
    arena_bytes: Count  # at the example sizes
    arena_formula: Size
    weight_bytes: Count
    state_bytes: Count
    launches: tuple[Launch, ...]  # in handle order
    kernels: tuple[Kernel, ...]
    build_id: str | None = None  # shared with the trace folder and the profiles of this build
    math: str = "precise"  # or "fast"
    quantize: str | None = None  # the mode that --quantize was given
    cuda_driver: str | None = None  # the oldest CUDA release whose driver runs it, such as "13.0"
    functions: tuple[Function, ...] = ()
    state: tuple[StateBuffer, ...] = ()
    replaceable: bool = False  # its weights can be replaced
    needs_grad_mode: bool = False  # in eager, the model runs only if its caller enables gradients
    generation: Generation | None = None  # if it was built with --task generate
    quantization: QuantizationSummary | None = None  # with --quantize

    @property
    def draws_random_numbers(self) -> bool:
        return any(buffer.name == RANDOM_STATE for buffer in self.state)

    @property
    def has_collectives(self) -> bool:
        return any(launch.kind == "collective" for launch in self.launches)

    def kernel(self, name: str) -> Kernel | None:
        """Returns the kernel of that name, or None for the name of a fallback."""
        return next((kernel for kernel in self.kernels if kernel.name == name), None)

    def example_sizes(self) -> dict[str, int]:
        """Returns the value that each dynamic size has in the example inputs, those of other functions included."""
        others = (symbol for function in self.functions for symbol in function.symbols)
        return {symbol.name: symbol.example for symbol in (*others, *self.symbols)}

    def function_of(self, handle: int) -> Function:
        return next(function for function in self.functions if handle in function.handles)


def decode_manifest(text: bytes) -> Manifest:
    """Parses manifest.json and checks its types. `validation` checks that its fields agree with one another."""
    try:
        manifest = decode_versioned(text, Manifest, "format_version", FORMAT_VERSION)
    except NewerVersionError as error:
        raise ArtifactError(f"it {error}") from None
    except MissingFieldError as error:
        raise ArtifactError(f"its manifest lacks the field {error.field}") from error
    except ValueError as error:
        raise ArtifactError(f"its manifest is malformed: {error}") from error
    if manifest.functions:
        return manifest
    signature = {name: getattr(manifest, name) for name in _SIGNATURE_FIELDS}  # the first release had one function
    only = Function(DEFAULT_FUNCTION, **signature, first_handle=1, launch_count=len(manifest.launches))
    return replace(manifest, functions=(only,))
