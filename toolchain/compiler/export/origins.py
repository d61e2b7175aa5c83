"""Works out, while export traces an operator, which lines and which module of the model called it."""

import inspect
import linecache
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from types import CodeType, FrameType

import torch
from torch import fx

from toolchain.compiler.pytorch.module_paths import has_slice
from toolchain.compiler.pytorch.stacks import parse_stack
from toolchain.trace.record.pytorch_files import is_pytorch_file

_COMPILER_FOLDER = str(Path(__file__).parents[1])
_LAYERS_FOLDER = str(Path(torch.nn.modules.__file__).parent)
_TRITON_LAUNCHERS = ("/triton/runtime/jit.py", "/triton/runtime/autotuner.py")
_GENERATED_FILE = "<eval_with_key>"  # the file name of the code that FX generates for a graph


@lru_cache(maxsize=4096)  # asked for every frame of every operator
def is_model_code(file: str, function: str) -> bool:
    """Whether a frame says something about the model. Of PyTorch's own frames, only its layers' `forward` does."""
    if is_pytorch_file(file):
        return file.startswith(_LAYERS_FOLDER) and function == "forward"
    if file.endswith(_TRITON_LAUNCHERS):
        return False
    return not file.startswith((_GENERATED_FILE, "<string>", _COMPILER_FOLDER)) and not file.endswith("contextlib.py")


def _is_decorator(code: CodeType) -> bool:
    """Whether a function is a closure that takes `*args, **kwargs`, and so most likely just passes a call on."""
    flags = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_NESTED
    return code.co_flags & flags == flags and code.co_name != "forward"


class OriginFinder:
    """Answers for one trace of `root`, which runs in the frames below `start`."""

    def __init__(self, root: torch.nn.Module, start: FrameType) -> None:
        self._start = start
        self._nodes_by_name: dict[fx.GraphModule, dict[str, fx.Node]] = {}
        self._modules_by_id = {str(id(module)): module for module in root.modules()}
        # The proxies that export wraps modules in share their `__dict__`, so that identifies a module in either form.
        self._paths: dict[int, list[str]] = defaultdict(list)
        for path, module in root.named_modules(remove_duplicate=False):
            self._paths[id(vars(module))].append(path)

    def _frames(self) -> Iterator[FrameType]:
        """Yields the frames of the running trace, innermost first."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._start:
            yield frame
            frame = frame.f_back

    def _running_node(self, frame: FrameType) -> fx.Node | None:
        """Returns the node that a frame of generated code is running.

        Dynamo traces the bodies of branches and loops into graphs first, and export then traces the code generated for
        them. Each line of that code is one node, which knows its real source.
        """
        if _GENERATED_FILE not in frame.f_code.co_filename:
            return None
        module = frame.f_locals.get("self")
        name = re.match(r"\s*(\w+)", linecache.getline(frame.f_code.co_filename, frame.f_lineno))
        if not isinstance(module, fx.GraphModule) or not name:
            return None
        if module not in self._nodes_by_name:
            self._nodes_by_name[module] = {node.name: node for node in module.graph.nodes}
        return self._nodes_by_name[module].get(name[1])

    def stack(self, inside: CodeType | None = None) -> traceback.StackSummary:
        """Returns the model's part of the current Python stack, or of what `inside` called, outermost frame first."""
        found: list[traceback.FrameSummary] = []
        for frame in takewhile(lambda frame: frame.f_code is not inside, self._frames()):
            file, function = frame.f_code.co_filename, frame.f_code.co_name
            if is_model_code(file, function):
                if not (found and _is_decorator(frame.f_code)):
                    found.append(traceback.FrameSummary(file, frame.f_lineno, function, lookup_line=False))
            elif node := self._running_node(frame):
                seen = {(summary.filename, summary.lineno) for summary in found}
                for source in reversed(parse_stack(node.stack_trace or "")):
                    if is_model_code(source.file, source.function) and (source.file, source.line) not in seen:
                        found.append(
                            traceback.FrameSummary(source.file, source.line, source.function, line=source.text)
                        )
        return traceback.StackSummary.from_list(found[::-1])

    def module_in_body(self) -> tuple[str, str] | None:
        """Returns the path and class name of the innermost module that the body of a branch or a loop has entered."""
        for node in filter(None, map(self._running_node, self._frames())):
            for key, (expression, _) in reversed(node.meta.get("nn_module_stack", {}).items()):
                # Dynamo's key is the module's id, and then "@2" or the like for a repeated call.
                module = self._modules_by_id.get(key.partition("@")[0])
                if module is not None:
                    return self.path_of(module, expression), f"{type(module).__module__}.{type(module).__qualname__}"
        return None

    def path_of(self, module: torch.nn.Module, recorded: str) -> str:
        """Returns the module's path. If it has several, `recorded`, which says how it was reached, decides."""
        paths = self._paths.get(id(vars(module)), [])
        if len(paths) == 1:
            return paths[0]
        if not paths or recorded in paths or has_slice(recorded):  # the importer resolves slices
            return recorded
        reached_by = re.findall(r"\w+", recorded)[::-1]

        def common_ending(path: str) -> list[bool]:
            return [ours == theirs for ours, theirs in zip(reversed(path.split(".")), reached_by)]

        return max(paths, key=common_ending)
