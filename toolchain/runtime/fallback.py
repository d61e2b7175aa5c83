"""Operators that run in PyTorch: how a call is written down at build time, and how it is made during a run.

A call is JSON: {"op": "aten.foo.default", "args": [...], "kwargs": {...}}. None, bools, integers, finite floats,
strings and lists stand for themselves. Everything else is an object with one of these keys:

    {"tensor": i}                operand i; with "complex": true, its last dimension holds the two parts
    {"size": i}                  the integer in operand i
    {"float": "inf"}             {"complex": [real, imaginary]}
    {"torch": "float32"}         a dtype, layout or memory format
    {"device": null}             the model's device

The results are flattened: None is skipped, a number becomes a 0-d tensor, a complex tensor its real view.
If the call has "mutated": [i, ...], those operands follow as further results, as the operator left them.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import orjson

from toolchain.errors import RunError
from toolchain.runtime import abi
from toolchain.runtime.collectives import run_collective

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class TensorRef:
    index: int
    complex: bool = False


@dataclass(frozen=True)
class SizeRef:
    index: int


def encode_call(op: str, args: Sequence[object], kwargs: Mapping[str, object]) -> str:
    """Returns the call as JSON. Raises ValueError for an argument that has no encoding."""
    call = {"op": op, "args": _encode(list(args)), "kwargs": {name: _encode(value) for name, value in kwargs.items()}}
    return orjson.dumps(call).decode()


def _encode(value: object) -> object:
    import torch

    if isinstance(value, TensorRef):
        return {"tensor": value.index, "complex": True} if value.complex else {"tensor": value.index}
    if isinstance(value, SizeRef):
        return {"size": value.index}
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"float": str(value)}
    if isinstance(value, complex):
        return {"complex": [_encode(value.real), _encode(value.imag)]}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": None}
    if value is None or isinstance(value, bool | int | str):
        return value
    raise ValueError(f"an argument of type {type(value).__name__} cannot be passed to a fallback or to C")


def decode_argument(value: object, operands: Sequence[torch.Tensor], device: torch.device) -> Any:
    """Inverts the encoding, given the call's tensors and the model's device."""
    import torch

    if isinstance(value, list):
        return [decode_argument(item, operands, device) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        operand = operands[value["tensor"]]
        return torch.view_as_complex(operand) if value.get("complex") else operand
    if "size" in value:
        return int(operands[value["size"]])
    if "float" in value:
        return float(value["float"])
    if "complex" in value:
        return complex(*decode_argument(value["complex"], operands, device))
    return getattr(torch, value["torch"]) if "torch" in value else device


def call_operator(call: Mapping[str, Any], operands: Sequence[torch.Tensor], device: torch.device) -> list[Any]:
    """Makes a call that `encode_call` wrote, and returns the tensors and numbers that result. It may write operands."""
    args = decode_argument(call["args"], operands, device)
    kwargs = {name: decode_argument(value, operands, device) for name, value in call["kwargs"].items()}
    return [*_flatten(_operator(call["op"])(*args, **kwargs)), *(operands[k] for k in call.get("mutated", ()))]


def _operator(name: str) -> Callable[..., object]:
    import torch

    found: Any = torch.ops
    try:
        for part in name.split("."):
            found = getattr(found, part)
    except AttributeError:
        raise RunError(f"the operator {name} is not registered: import the module that defines it") from None
    return found


def _flatten(result: object) -> Iterator[Any]:
    """Yields the tensors and numbers in an operator's result."""
    import torch

    if isinstance(result, list | tuple):
        for item in result:
            yield from _flatten(item)
    elif isinstance(result, torch.Tensor) and result.is_complex():
        yield torch.view_as_real(result.resolve_conj())
    elif result is not None:
        yield result


class FallbackRunner:
    """The C callback of one instance. An exception cannot cross C, so it waits in `caught` for the run to return."""

    def __init__(self, device: str, device_index: int) -> None:
        import torch

        self._device = torch.device("cpu") if device == "cpu" else torch.device(device, device_index)
        self.caught: BaseException | None = None

    def __call__(
        self, user: int | None, pointer: ctypes._Pointer[abi.FallbackCall], message: int, capacity: int
    ) -> int:
        import torch

        try:
            request = pointer.contents
            with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
                if self._device.type == "cpu":
                    self._run_operator(request)
                else:
                    with torch.cuda.stream(self._stream(request.stream)):
                        self._run_operator(request)
        except BaseException as error:
            self.caught = error
            text = str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"
            data = text.encode(errors="replace")[: capacity - 1] + b"\0"
            ctypes.memmove(message, data, len(data))
            return 1
        return 0

    def _stream(self, handle: int | None) -> torch.cuda.Stream:
        import torch

        return torch.cuda.ExternalStream(handle, self._device) if handle else torch.cuda.default_stream(self._device)

    def _run_operator(self, request: abi.FallbackCall) -> None:
        import torch

        call = orjson.loads(request.call)
        if "collective" in call:
            run_collective(call, self._view(request.inputs[0]), self._view(request.outputs[0]))
            return
        # Copies, because an operator may write to its operands or keep them, and the arena is reused.
        operands = [self._view(request.inputs[k]).clone() for k in range(request.input_count)]
        results = call_operator(call, operands, self._device)
        if len(results) != request.output_count:
            raise RunError(f"{call['op']} gave {len(results)} results, but {request.output_count} when it was exported")
        for k, result in enumerate(results):
            target = self._view(request.outputs[k])
            if not isinstance(result, torch.Tensor):
                target.fill_(result)
            elif (result.dtype, result.shape) == (target.dtype, target.shape):
                target.copy_(result)
            else:
                raise RunError(
                    f"{call['op']} gave {result.dtype}{list(result.shape)}, but the exported program "
                    f"expects {target.dtype}{list(target.shape)}"
                )

    def _view(self, tensor: abi.Tensor) -> torch.Tensor:
        """Returns the runtime's memory as a tensor."""
        import torch

        dtype, shape = getattr(torch, abi.DTYPE_NAMES[tensor.dtype]), tensor.shape[: tensor.rank]
        if tensor.bytes == 0:
            return torch.empty(shape, dtype=dtype, device=self._device)
        if self._device.type == "cpu":
            raw = torch.frombuffer((ctypes.c_char * tensor.bytes).from_address(tensor.data), dtype=torch.uint8)
        else:
            interface = {"shape": (tensor.bytes,), "typestr": "|u1", "data": (tensor.data, False), "version": 2}
            raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self._device)
        return raw.view(dtype).view(shape)
