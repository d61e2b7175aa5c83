"""The operators that compile, from the front end's registry."""

import difflib

import msgspec

from toolchain.errors import UnsupportedError


class Operator(msgspec.Struct, frozen=True):
    name: str
    support: str  # "lowered" directly, or "decomposed" by PyTorch into others


class OperatorList(msgspec.Struct, frozen=True):
    operators: list[Operator]


def find_operators(text: str) -> OperatorList:
    """Returns the supported operators whose name holds `text`."""
    from toolchain.compiler.frontend.operator_table import supported_operators  # it imports PyTorch

    supported, wanted = supported_operators(), _bare_name(text)
    found = [Operator(name, how) for name, how in supported.items() if wanted in name.partition(".")[2].lower()]
    if not found:
        near = difflib.get_close_matches(f"aten.{wanted}", supported, cutoff=0.8)
        hint = f" Near it: {', '.join(near)}." if near else ""
        raise UnsupportedError(
            f"no supported operator matches {text!r}.{hint} With --allow-fallback, PyTorch runs any."
        )
    return OperatorList(found)


def _bare_name(text: str) -> str:
    """Returns `add` for a name pasted from a graph or an error: `torch.ops.aten.add.Tensor`, or `aten::add`."""
    _, namespace, rest = text.strip().lower().replace("::", ".").rpartition("aten.")
    return rest.partition(".")[0] if namespace else rest.rpartition(".")[2]
