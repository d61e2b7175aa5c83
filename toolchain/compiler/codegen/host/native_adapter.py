"""C++ that turns a launch's buffers and integers into the `tc_operator_call` of a custom operator."""

import itertools
import math
from typing import Any

import orjson

from toolchain.compiler.codegen.host.c_syntax import c_bound, c_dtype, c_function, c_list, c_string
from toolchain.compiler.ir.plan import Opaque, accesses
from toolchain.compiler.ir.sym import Shape
from toolchain.errors import UnsupportedError
from toolchain.runtime.abi import DTYPE_CODES, MAX_RANK

_ARRAYS = ("tc_tensor", "int64_t", "double", "char")  # in the order of tc_argument's fields


def native_integers(launch: Opaque) -> Shape:
    """Returns what the adapter takes: the launch's sizes, and then the shape and the strides of each buffer."""
    return (*launch.sizes, *(e for buffer, _ in accesses(launch) for e in (*buffer.shape, *buffer.strides)))


def adapter(launch: Opaque, entry: str) -> str:
    """Returns the definition of the launch's name as a `NativeKernel` that calls the C function `entry`."""
    call, tensors = orjson.loads(launch.call), _tensors(launch)
    inputs, outputs = tensors[: len(launch.inputs)], tensors[len(launch.inputs) :]
    body, arguments = [], []
    for k, argument in enumerate([*call["args"], *call["kwargs"].values()]):
        kind, values = _array(argument, inputs, call["op"])
        if values:
            body.append(f"const {kind} values_{k}[] = {c_list(values)};")
        count = len(argument.encode()) if isinstance(argument, str) else len(values)
        arguments.append(c_list([count, *(f"values_{k}" if values and kind == one else "nullptr" for one in _ARRAYS)]))
    if launch.has_workspace:
        body.append(f"const tc_tensor workspace = {outputs.pop()};")
        body.append("call.workspace = workspace.data, call.workspace_bytes = workspace.bytes;")
    results = outputs[: len(outputs) - len(call.get("mutated", ()))]
    body += [
        f"const tc_argument arguments[] = {c_list([*arguments, '{}'])};",
        f"const tc_tensor results[] = {c_list([*results, '{}'])};",
        f"call.arguments = arguments, call.argument_count = {len(arguments)};",
        f"call.results = results, call.result_count = {len(results)};",
        f"return {entry}(&call);",
    ]
    head = f"static int32_t adapt_{launch.name}(tc_operator_call& call, void* const* buffers, const int64_t* integers)"
    return "\n".join(
        [
            f'extern "C" int32_t {entry}(const tc_operator_call*);',
            *c_function(head, body),
            f"static const NativeKernel {launch.name} = {{{c_string(launch.code.name)}, adapt_{launch.name}}};",
        ]
    )


def _tensors(launch: Opaque) -> list[str]:
    buffers = [buffer for buffer, _ in accesses(launch)]
    if any(len(buffer.shape) > MAX_RANK for buffer in buffers):
        raise UnsupportedError(f"the tensors of the operator {launch.code.name} may have at most {MAX_RANK} dimensions")
    starts = itertools.accumulate((2 * len(buffer.shape) for buffer in buffers), initial=len(launch.sizes))
    return [
        f"strided(buffers[{k}], {c_dtype(buffer.dtype.value)}, {len(buffer.shape)}, integers + {start})"
        for k, (buffer, start) in enumerate(zip(buffers, starts))
    ]


def _array(argument: Any, inputs: list[str], op: str) -> tuple[str, list[str]]:
    """Returns the element type and the values of an argument in the encoding of `toolchain.runtime.fallback`."""
    if argument is None or argument == {"device": None}:
        return "", []
    if isinstance(argument, str):
        return "char", [c_string(argument)]
    items = [_value(item, inputs, op) for item in (argument if isinstance(argument, list) else [argument])]
    kinds = {kind for kind, _ in items}
    if kinds == {"int64_t", "double"}:
        return "double", [f"double({value})" for _, value in items]
    return next(iter(kinds), ""), [value for _, value in items]


def _value(item: Any, inputs: list[str], op: str) -> tuple[str, str]:
    match item:
        case None:
            return "tc_tensor", "tc_tensor{}"
        case int():
            return "int64_t", c_bound(item)
        case float():
            return "double", item.hex()
        case {"tensor": position}:
            return "tc_tensor", inputs[position]
        case {"size": position}:
            return "int64_t", f"integers[{position - len(inputs)}]"
        case {"float": text}:
            return "double", '__builtin_nan("")' if math.isnan(float(text)) else text.replace("inf", "__builtin_inf()")
        case {"torch": name} if name in DTYPE_CODES:
            return "int64_t", c_dtype(name)
    raise UnsupportedError(f"{op} takes the argument {orjson.dumps(item).decode()}, which tc cannot pass to C")
