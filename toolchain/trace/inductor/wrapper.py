"""Finds the launches in Inductor's Python or C++ wrapper, in the order in which they run."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass

_HANDLE_COMMENT = re.compile(r"\[Provenance debug handles\] (\S+):([0-9]{1,9})$")
_SOURCE_COMMENT = re.compile(r"Source Nodes: \[([^\]]*)\]")
_CPP_ENTRY = re.compile(r"^[^\s/#].*(?:AOTInductorModel::run_impl|inductor_entry_impl)\(", re.MULTILINE)
_PYTHON_FUNCTION = re.compile(r"( *)def (\w+)\(")
_PYTHON_STRING = re.compile(r"'''.*?'''|\"\"\".*?\"\"\"", re.DOTALL)
_SUBGRAPH_CALL = re.compile(r"(?:^|= )(?:self\.partitions\[([0-9]+)\]|(\w+))\(")
_SUBGRAPH_COMMENT = re.compile(r"(?:#|//) subgraph: (\w+)")
_CONTROL_FLOW = re.compile(r"(true|false|cond|body)_graph")
_RAW_STRING = re.compile(r'R"\(.*?\)"\);', re.DOTALL)  # for the profiler: it quotes the model's source
# Each has one group: the name under which Inductor's provenance lists the call.
_LAUNCH_PATTERNS = (
    r"^(\w+)\.run\(",  # a Triton kernel, from Python
    r"^call_(\w+)\(.*\bstream",  # a Triton kernel, from C++
    r"^launchKernel\((?:kernels_?\.)?(\w+),",  # the same, in older releases
    r"^(cpp_\w+)\(",
    r"(?:^|= )(extern_kernels\.\w+|aten\.[\w.]+|torch\.ops\.(?!inductor\.|profiler\.)[\w.]+)\(",
    r"\b(aoti_torch_(?:(?:cpu|cuda|xpu|mps)_\w+|(?!assign_)\w+_out|convolution|proxy_executor_call_function))\(",
)
_LAUNCH = re.compile("|".join(_LAUNCH_PATTERNS))


@dataclass(frozen=True)
class WrapperCall:
    name: str
    handle: int | None  # None if the wrapper does not state one
    source_nodes: tuple[str, ...] = ()  # the pre-grad nodes that the comment above the call names
    region: str = ""  # the subgraphs that it is in, such as a branch or a loop's body, outermost first


def wrapper_calls(code: str) -> list[WrapperCall]:
    """Returns one entry for each launch site. A handle comment stands for the call that follows it."""
    calls: list[WrapperCall] = []
    source_nodes: tuple[str, ...] = ()
    has_handle_comment = False
    for line, region in _entry_lines(code):
        if line.startswith(("#", "//")):
            if comment := _SOURCE_COMMENT.search(line):
                source_nodes = tuple(name.strip() for name in comment[1].split(","))
            elif comment := _HANDLE_COMMENT.search(line):
                calls.append(WrapperCall(comment[1], int(comment[2]), source_nodes, region))
                source_nodes, has_handle_comment = (), True
        elif launch := _LAUNCH.search(line):
            if not has_handle_comment:
                calls.append(WrapperCall(next(filter(None, launch.groups())), None, source_nodes, region))
            source_nodes, has_handle_comment = (), False
    return calls


def _entry_lines(code: str) -> Iterator[tuple[str, str]]:
    """Returns the stripped lines of the function that runs the model, each with its region."""
    if entry := _CPP_ENTRY.search(code):
        body = _RAW_STRING.sub('""', code[entry.end() :]).partition("\n}")[0]
        return _with_regions(body.split("\n"))
    return _inlined("call", _python_functions(code))


def _with_regions(lines: Iterable[str], functions: Container[str] = ()) -> Iterator[tuple[str, str]]:
    """A subgraph that is written in place starts at its comment, and lasts as long as its indentation."""
    subgraphs: list[tuple[int, str]] = []
    for line in filter(str.strip, lines):
        indent, comment = len(line) - len(line.lstrip()), _SUBGRAPH_COMMENT.fullmatch(line.strip())
        while subgraphs and indent < subgraphs[-1][0] + bool(comment):
            subgraphs.pop()
        if comment and _CONTROL_FLOW.search(comment[1]) and comment[1] not in functions:
            subgraphs.append((indent, comment[1]))
        yield line.strip(), "/".join(name for _, name in subgraphs)


def _python_functions(code: str) -> dict[str, list[str]]:
    """Returns the lines of each function, by its name. Kernels are inside strings, and are left out."""
    functions: dict[str, list[str]] = {}
    body: list[str] = []
    for line in _PYTHON_STRING.sub("", code).split("\n"):
        if definition := _PYTHON_FUNCTION.match(line):
            body = functions[definition[2]] = []
        elif line.startswith(" "):
            body.append(line)
        elif line:
            body = []
    return functions


def _inlined(entry: str, functions: Mapping[str, list[str]]) -> Iterator[tuple[str, str]]:
    """Yields a function's lines, with those of each graph partition or subgraph where it is first called."""
    unvisited = dict(functions)
    stack = [(_with_regions(unvisited.pop(entry, ()), functions), "")]
    while stack:
        lines, outer = stack[-1]
        if (found := next(lines, None)) is None:
            stack.pop()
            continue
        line, region = found[0], outer + found[1]
        yield line, region
        if call := _SUBGRAPH_CALL.search(line):
            name = call[2] or f"partition_{call[1]}"
            inner = f"{region}/{name}" if _CONTROL_FLOW.search(name) else region
            stack.append((_with_regions(unvisited.pop(name, ()), functions), inner))
