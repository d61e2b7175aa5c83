"""Runs `torch.export`, keeping the whole Python stack of every operator."""

import contextlib
import inspect
import linecache
import logging
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.export._trace
from torch import fx
from torch._dynamo.exc import UserError
from torch.export import Dim, ExportedProgram
from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils import _pytree as pytree

from toolchain.compiler.export import size_one_branches
from toolchain.compiler.export.buffer_assignments import Effects, LostState
from toolchain.compiler.export.containers import dataclass_results, exportable
from toolchain.compiler.export.meta_overrides import own_shape_rules
from toolchain.compiler.frontend.eager_strides import may_lack_copies
from toolchain.compiler.frontend.stacks import is_pytorchs, parse_stack
from toolchain.compiler.sources.input_specs import resized
from toolchain.errors import BuildError

_COMPILER = str(Path(__file__).parents[1])
_LAYERS = str(Path(torch.nn.modules.__file__).parent)


@lru_cache(maxsize=4096)  # asked for every frame of every operator
def _is_the_models(file: str, function: str) -> bool:
    """Of PyTorch's own frames, only the `forward` of its layers says something about the model."""
    if is_pytorchs(file):
        return file.startswith(_LAYERS) and function == "forward"
    return (
        not file.startswith(("<eval_with_key>", "<string>"))
        and not file.endswith("contextlib.py")
        and not file.startswith(_COMPILER)
    )


def _is_decorator(code: CodeType) -> bool:
    """A closure that takes `*args, **kwargs` only hands a call on."""
    forwards = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_NESTED
    return code.co_flags & forwards == forwards and code.co_name != "forward"


def _traced_from(frame: FrameType) -> list[traceback.FrameSummary]:
    """Dynamo traces `cond` and loop bodies into generated code. Each line is a node that knows its real source."""
    module = frame.f_locals.get("self")
    text = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    name = re.match(r"\s*(\w+)", text)
    if not isinstance(module, fx.GraphModule) or not name:
        return []
    stack = next((node.meta.get("stack_trace") for node in module.graph.nodes if node.name == name[1]), None)
    frames = [f for f in parse_stack(stack or "") if _is_the_models(f.file, f.function)]
    return [traceback.FrameSummary(f.file, f.line, f.function, line=f.text) for f in frames]


def _model_frames(start: FrameType) -> traceback.StackSummary:
    found: list[traceback.FrameSummary] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not start:
        code = frame.f_code
        file, function = code.co_filename, code.co_name
        if "<eval_with_key>" in file:
            seen = {(f.filename, f.lineno) for f in found}
            found += [f for f in reversed(_traced_from(frame)) if (f.filename, f.lineno) not in seen]
        elif _is_the_models(file, function) and not (found and _is_decorator(code)):
            found.append(traceback.FrameSummary(file, frame.f_lineno, function, lookup_line=False))
        frame = frame.f_back
    return traceback.StackSummary.from_list(found[::-1])


@contextlib.contextmanager
def _whole_stacks(start: FrameType) -> Iterator[None]:
    """Export keeps only frames named `forward`, which hides helper functions, and it forgets who asked for each
    condition on sizes. It has no options for either."""
    with (
        mock.patch.object(fx.proxy.TracerBase, "_filter_traceback_frames", lambda self, _: _model_frames(start)),
        mock.patch.object(ShapeEnv, "cleanup", lambda self: None),
    ):
        yield


@contextlib.contextmanager
def _failing_quietly() -> Iterator[None]:
    """A failed export prints the graph so far, twice, and logs its own search for a hint. Both bury the error."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("Unable to find user code")

    logger = logging.getLogger(ShapeEnv.__module__)
    logger.addFilter(is_wanted)
    try:
        with mock.patch.object(torch.export._trace, "print", lambda *args, **kwargs: None, create=True):
            yield
    finally:
        logger.removeFilter(is_wanted)


def _failure(error: Exception) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__)[1:] if not is_pytorchs(f.filename)]
    frames = [f for f in frames if _is_the_models(f.filename, f.name)]
    place = f" at {frames[-1].filename}:{frames[-1].lineno} ({frames[-1].line})" if frames else ""
    reason = re.split(r"\n\s*(?:For more information|For more details|Set TORCH|The error above)", str(error).strip())[
        0
    ]
    reason = re.sub(r" For more information, run with TORCH_LOGS=.*", "", reason).strip()
    reason = re.sub(r" If you're using mark_dynamic.*", "", reason)
    reason = "\n".join(dict.fromkeys(reason.splitlines()))  # each input of a tied dimension repeats its complaint
    if re.search(r"Found <class '[\w.]+Cache'> in output", reason):
        reason = "it returns a cache object; pass use_cache=False, or keep the cache in buffers"
    if isinstance(error, GuardOnDataDependentSymNode):
        reason = (
            f"{reason.partition(' (unhinted')[0]}\nPython cannot branch or count on a tensor's values here: "
            "use torch.cond, torch.where or torch.while_loop, or state what holds with torch._check"
        )
    return f"torch.export could not trace the model{place}: {type(error).__name__}: {reason}"


def split_call(program: Any) -> tuple[torch.nn.Module, tuple[Any, ...], dict[str, Any]]:
    """`(module, args)` or `(module, args, kwargs)`, checked."""
    if not (isinstance(program, tuple | list) and len(program) in (2, 3) and isinstance(program[0], torch.nn.Module)):
        given = type(program).__name__
        if isinstance(program, tuple | list):
            given = f"({', '.join(type(item).__name__ for item in program)})"
        raise BuildError(f"expected (module, args), (module, args, kwargs) or an ExportedProgram, but got {given}")
    module, args, kwargs = program[0], program[1], program[2] if program[2:] else None
    if isinstance(args, Mapping) and kwargs is None:  # such as a tokenizer's result
        args, kwargs = (), args
    args = (args,) if isinstance(args, torch.Tensor | np.ndarray) else args
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping | None):
        raise BuildError("the example's args must be a tuple, and its kwargs a dict")
    args, kwargs = exportable((tuple(args), dict(kwargs or {})))
    return module, args, kwargs


def _prepared(module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> Any:
    """The example as export needs it. Export specialises a dynamic size of 1, and takes a tensor that is passed twice
    for one input, so that it would ignore the other."""
    widths: dict[int, list[int]] = {}

    def widen(path: Any, x: Any, dims: Any) -> None:
        if isinstance(x, torch.Tensor) and dims and x.numel():
            shape = widths[id(x)] = list(x.shape)
            for d, dim in dims.items() if isinstance(dims, dict) else enumerate(dims):
                asked = type(dim) is Dim or getattr(dim, "type", None) is Dim.DYNAMIC.type
                if asked and d < len(shape) and shape[d] == 1 and (dim.max is None or dim.max > 1):
                    shape[d] = max(2, dim.min or 0)

    if dynamic_shapes is not None:
        named = _combine_args(module, args, kwargs)
        _tree_map_with_path(
            widen,
            named if isinstance(dynamic_shapes, dict) else type(dynamic_shapes)(named.values()),
            dynamic_shapes,
            tree_name="inputs",
        )
    seen: set[int] = set()

    def own(x: torch.Tensor) -> torch.Tensor:
        wide = resized(x, widths.get(id(x), x.shape))
        repeated = id(x) in seen
        seen.add(id(x))
        return wide.clone() if repeated else wide

    return pytree.tree_map_only(torch.Tensor, own, (args, kwargs))


def _traced(effects: Effects, example: Any, shapes: Any) -> tuple[ExportedProgram, list[size_one_branches.Branch]]:
    def trace(**options: Any) -> ExportedProgram:
        export = partial(torch.export.export, effects.module, *example, dynamic_shapes=shapes, strict=False, **options)
        return effects.traced(export)

    with (
        _whole_stacks(sys._getframe()),
        own_shape_rules(),
        size_one_branches.recording_branches() as branches,
        torch.no_grad(),
    ):
        try:
            return trace(), branches
        except UserError as error:
            if "Constraints violated" not in str(error) or "to be a constant" in str(error):
                raise
            branches.clear()
            # A condition that a Dim cannot state, such as divisibility, becomes a run-time check.
            return trace(prefer_deferred_runtime_asserts_over_guards=True), branches


def _recorded_contiguous(x: torch.Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Any:
    """Of an alias, or export would take later uses of `x` for uses of the result."""
    return torch.ops.aten.contiguous.default(torch.ops.aten.alias.default(x), memory_format=memory_format)


def _export(module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> ExportedProgram:
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # a ShapesCollection knows its tensors by identity
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
    example, effects = _prepared(module, args, kwargs, dynamic_shapes), Effects(module)
    exported, branches = _traced(effects, example, dynamic_shapes)
    if may_lack_copies(exported.graph_module):
        with mock.patch.object(torch.Tensor, "contiguous", _recorded_contiguous):
            exported, branches = _traced(effects, example, dynamic_shapes)
    effects.check(example)
    if branches:
        size_one_branches.mark_refused(module, exported, branches)
    exported._example_inputs = (args, kwargs)
    return exported


def export_program(program: Any, dynamic_shapes: Any = None) -> ExportedProgram:
    """`program` is an `ExportedProgram`, `(module, args)` or `(module, args, kwargs)`."""
    if isinstance(program, ExportedProgram):
        if dynamic_shapes is not None:
            raise BuildError("an ExportedProgram has its shapes already; pass dynamic_shapes to torch.export.export")
        return program
    call = split_call(program)
    try:
        with dataclass_results(call[0]), _failing_quietly():
            return _export(*call, dynamic_shapes)
    except LostState:
        raise
    except Exception as error:
        raise BuildError(_failure(error)) from error
