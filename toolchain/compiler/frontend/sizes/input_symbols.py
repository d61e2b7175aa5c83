"""Gives each dynamic size of the inputs a symbol in tc's integer algebra."""

from collections.abc import Sequence

import torch
from torch.export import ExportedProgram

from toolchain.compiler.frontend.core.symbols import SizeEnv
from toolchain.compiler.frontend.core.values import Refusal
from toolchain.compiler.frontend.signature import Argument
from toolchain.compiler.pytorch.size_ranges import dim_names, linear_form, shape_env_of, size_range


def bind_symbols(exported: ExportedProgram, sizes: SizeEnv, arguments: Sequence[Argument]) -> None:
    tensors = [a for a in arguments if isinstance(a.fake, torch.Tensor)]
    names = dim_names(shape_env_of(exported))
    dims = [(a, d, raw) for a in tensors for d, raw in enumerate(a.fake.shape) if isinstance(raw, torch.SymInt)]
    for argument, dim, raw in sorted(dims, key=lambda item: not item[2].node.expr.is_Symbol):
        expr = raw.node.expr
        new = [symbol for symbol in expr.free_symbols if sizes.is_new(symbol)]
        if not new:
            continue
        seen = raw.node.hint  # the traced size; a stored example may have a size of 1, which hides the layout
        line = linear_form(expr, new[0]) if len(expr.free_symbols) == 1 else None
        lo, hi = size_range(exported, new[0])
        if line is None:
            raise Refusal(
                f"export made dimension {dim} of {argument.name} a formula of sizes that no other dimension gives; "
                "declare it with a Dim of its own, or as a * Dim + b"
            )
        example = int(min(max(lo, 2), hi)) if seen is None else (int(seen) - line[1]) // line[0]
        name = names.get(new[0], f"{argument.name}_dim{dim}")
        sizes.known[new[0]] = int(lo) if lo == hi else sizes.symbols.new(name, lo, hi, example)
