"""Evaluates the few PTX instructions with which kernels decode quantised weights. A register is an array of bytes."""

import re

import numpy as np
import torch

_TYPES = {"f16x2": torch.float16, "bf16x2": torch.bfloat16, "f32": torch.float32, "s8": torch.int8}
_TYPES |= {"e4m3x2": torch.float8_e4m3fn, "e5m2x2": torch.float8_e5m2}
_ARITHMETIC = {
    "sub": torch.sub,
    "fma": lambda a, b, c: a * b + c,
    "cvt": lambda *parts: torch.cat(parts[::-1], 1),  # the first operand goes into the upper half
}


def _look_up(a, b, c, table):
    """Bit k of the table is the result for the operands' bits that make up k."""
    wanted = [k for k in range(8) if table[0, 0] >> k & 1]
    return np.bitwise_or.reduce([(a if k & 4 else ~a) & (b if k & 2 else ~b) & (c if k & 1 else ~c) for k in wanted])


def _execute(instruction, operands):
    operator, *suffixes = instruction.split(".")
    if operator in ("mov", "lop3"):
        return operands[0] if operator == "mov" else _look_up(*operands)
    types = [_TYPES[suffix] for suffix in suffixes if suffix != "rn"]
    numbers = [torch.tensor(x).view(types[-1]).double() for x in operands]
    return _ARITHMETIC[operator](*numbers).to(types[0]).view(torch.uint8).numpy()


def evaluate(text, inputs, outputs, pack):
    """`inputs` are arrays of one shape, and `outputs` NumPy's types. A register holds `pack` elements."""
    turns = inputs[0].size // pack
    given = (np.ascontiguousarray(x).view(np.uint8).reshape(turns, -1) for x in inputs)
    registers = {f"${k}": x for k, x in enumerate(given, len(outputs))}

    def read(name):
        return np.full((turns, 1), int(name, 16), np.uint32).view(np.uint8) if name[0] == "0" else registers[name]

    for statement in text.strip("{} ").split(";"):
        if statement.strip() and statement.split()[0] != ".reg":
            instruction, to, *names = re.findall(r"\{.*?\}|[^\s,]+", statement)
            parts = re.findall(r"[$\w]+", to)
            registers.update(zip(parts, np.split(_execute(instruction, list(map(read, names))), len(parts), 1)))
    return [registers[f"${k}"].copy().view(dtype).reshape(inputs[0].shape) for k, dtype in enumerate(outputs)]
