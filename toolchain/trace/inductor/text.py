"""Reads the text that PyTorch prints: stack traces, FX graphs, and Inductor's generated code."""

import re

from toolchain.trace.inductor.summary import ForeignPort
from toolchain.trace.record.origins import Frame, PreGradNode

_FRAME = re.compile(r'\s*File "(.*)", line ([0-9]{1,9}), in (.*)')
_LOCATION_COMMENT = re.compile(r"# (?:Annotation: .* )?File: (.*?):([0-9]{1,9}) in (.*?), code: ?(.*)")
_STATEMENT = re.compile(r'(\w+)(?:: "([^"]*)")? = (.*?)(?:;  .*)?')
_CALL = re.compile(r"([\w.]+)\((.*)\)")
_INFIX = {"+": "add", "-": "sub", "*": "mul", "/": "div", "@": "matmul", "**": "pow"}
_DTYPE_PREFIXES = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint", "c": "complex"}


def parse_stack(text: str) -> tuple[Frame, ...]:
    lines = text.split("\n")
    return tuple(
        Frame(found[1], int(found[2]), found[3].strip(), "" if _FRAME.fullmatch(below) else below.strip())
        for line, below in zip(lines, [*lines[1:], ""])
        if (found := _FRAME.fullmatch(line))
    )


def parse_graph(text: str) -> dict[str, PreGradNode]:
    """Returns the operator calls of a printed FX graph, each with the frame of the comment above it."""
    nodes: dict[str, PreGradNode] = {}
    stack: tuple[Frame, ...] = ()
    for line in map(str.strip, text.split("\n")):
        if line.startswith(("#", "def ")):
            location = _LOCATION_COMMENT.fullmatch(line)
            stack = (Frame(location[1], int(location[2]), location[3], location[4]),) if location else ()
        elif (statement := _STATEMENT.fullmatch(line)) and (call := _operator(statement[3], nodes)):
            result = re.sub(r"\].*", "]", statement[2] or "")
            nodes.setdefault(statement[1], PreGradNode(statement[1], *call, result, stack, "", ""))
    return nodes


def _operator(expression: str, nodes: dict[str, PreGradNode]) -> tuple[str, str] | None:
    """Returns the operator and its arguments. Fetching a weight and renaming an input are not calls."""
    if expression.startswith(("getattr(", "self.")) or expression.isidentifier():
        return None
    if call := _CALL.fullmatch(expression):
        receiver, _, method = call[1].partition(".")
        is_method = receiver in nodes or receiver.startswith("l_")
        return (f"Tensor.{method}" if is_method else call[1].removeprefix("torch.ops.")), call[2]
    words = expression.split(" ")
    if len(words) == 3 and words[1] in _INFIX:
        return f"operator.{_INFIX[words[1]]}", f"{words[0]}, {words[2]}"
    return "operator.getitem" if expression.endswith("]") else "operator", expression


def graph_inputs(text: str) -> tuple[ForeignPort, ...]:
    """Returns the tensor arguments of a pre-grad graph, less the weights that Dynamo passes in."""
    head = re.search(r"def forward\(.*", text)
    ports = []
    for name, prefix, bits, shape in re.findall(r'(\w+): "([a-z]+)(\w+)\[([^\]]*)\]', head[0] if head else ""):
        if not re.search("_(parameters|buffers)_", name):
            dtype = "bool" if prefix == "b" else _DTYPE_PREFIXES.get(prefix, prefix) + bits
            ports.append(_port(name, dtype, shape.split(", ") if shape else []))
    return tuple(ports)


def wrapper_inputs(code: str) -> tuple[ForeignPort, ...]:
    """Returns the inputs that an AOTInductor wrapper checks. It does not name a dynamic size."""
    ports = []
    for name, dtype in re.findall(r"int32_t (\w+)_expected_dtype = aoti_torch_dtype_(\w+)\(", code):
        fixed = {int(d): size for size, d in re.findall(rf"if \(([0-9]+) != {name}_size\[([0-9]{{1,2}})\]", code)}
        rank = max(map(int, re.findall(rf"\b{name}_(?:size|stride)\[([0-9]{{1,2}})\]", code)), default=-1) + 1
        ports.append(_port(name, dtype, [fixed.get(d, "?") for d in range(rank)]))
    return tuple(ports)


def _port(name: str, dtype: str, shape: list[str]) -> ForeignPort:
    sizes = [int(size) if re.fullmatch("[0-9]{1,18}", size) else size for size in shape]
    return ForeignPort(name, dtype, tuple(sizes))


def weight_bytes(code: str) -> int | None:
    """Returns None for the Python wrapper of `torch.compile`, which takes the weights as arguments."""
    if "AOTInductorModel::AOTInductorModel(" not in code:
        return None
    return sum(map(int, re.findall(r"constants_info_\[[0-9]+\]\.data_size = ([0-9]{1,15});", code)))


def kernel_source(code: str, name: str) -> str | None:
    """Returns None for a call into a library."""
    quoted = re.escape(name)
    in_python = rf"\b{quoted} = async_compile\.\w+\([^\n]*'''\n(.*?)'''"
    in_cpp = rf'(extern "C"\s+void\s+{quoted}\([^;{{]*\{{.*?\n\}}\n)'
    found = re.search(in_python, code, re.S) or re.search(in_cpp, code, re.S)
    return found[1] if found else None
