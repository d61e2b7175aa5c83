"""Runs `torch.export` on a module, and checks for what export drops without a word."""

import contextlib
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch._dynamo.exc import UserError
from torch.export import AdditionalInputs, ExportedProgram, ShapesCollection
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils.checkpoint import set_checkpoint_early_stop

from toolchain.compiler.export import examples, patches
from toolchain.compiler.export.callables import Function, drop_wrapper_from_names
from toolchain.compiler.export.containers import dataclass_results
from toolchain.compiler.export.examples import Arguments, DynamicShapes
from toolchain.compiler.export.generators import recorded_generators
from toolchain.compiler.export.grad_mode import lacks_gradients, may_take_gradients
from toolchain.compiler.export.gradients import BackwardOrigins, TakesGradients, refusing_outside_optimizers
from toolchain.compiler.export.library_patches import traceable_libraries
from toolchain.compiler.export.origins import OriginFinder, is_model_code
from toolchain.compiler.export.small_sizes import BranchLog, find_refused_sizes
from toolchain.compiler.export.stand_ins import StandIns
from toolchain.compiler.export.state.buffer_assignments import LostStateError, StateWatcher
from toolchain.compiler.pytorch.deferred_casts import DeferredCasts
from toolchain.compiler.pytorch.eager_strides import may_lack_copies
from toolchain.compiler.pytorch.export_notes import ExportNotes
from toolchain.compiler.pytorch.internals import TRACING_LOCK, UntestedTorchError, private, set_private
from toolchain.errors import BuildError, UnsupportedError
from toolchain.trace.record.pytorch_files import is_pytorch_file

_ADVICE_FOR_PYTORCH_DEVELOPERS = r"\n\s*(?:For more information|For more details|Set TORCH|The error above)"
_PACKED_LAYERS = r"torch\.ao\.nn\.(intrinsic\.)?quantized\.(dynamic\.)?modules"


def _reason(error: Exception) -> str:
    """Returns the part of PyTorch's message that helps the model's author, with tc's advice where it has any."""
    reason = re.split(_ADVICE_FOR_PYTORCH_DEVELOPERS, str(error).strip())[0]
    reason = re.sub(r" For more information, run with TORCH_LOGS=.*", "", reason).strip()
    reason = re.sub(r" If you're using mark_dynamic.*", "", reason)
    reason = "\n".join(dict.fromkeys(reason.splitlines()))  # each input of a tied dimension repeats its complaint
    if re.search(r"Found <class '[\w.]+Cache'> in output", reason):
        return "it returns a cache object; pass use_cache=False, or keep the cache in buffers"
    if lost := re.search(r"found a fake tensor in .*attribute: (\S+)\.", reason):
        return (
            f"it lost track of a tensor, at {lost[1]}. That happens to a gradient through a tensor subclass, such as "
            "a DTensor: give the layers plain weights"
        )
    if isinstance(error, GuardOnDataDependentSymNode):
        return (
            f"{reason.partition(' (unhinted')[0]}\nPython cannot branch or count on a tensor's values here: "
            "use torch.cond, torch.where or torch.while_loop, or state what holds with torch._check"
        )
    if re.search(r"(cond_fn|body_fn|while_loop).*(mutat|modifying)|mutat.*while_loop", reason, re.DOTALL):
        return (
            f"{reason}\nA loop's condition must not write to any tensor, nor its body to a carried value: "
            "compute the new value in the body, and return it among the carried values"
        )
    return reason


def _place(frames: Sequence[traceback.FrameSummary]) -> str:
    own = [
        frame for frame in frames if not is_pytorch_file(frame.filename) and is_model_code(frame.filename, frame.name)
    ]
    return f" at {own[-1].filename}:{own[-1].lineno} ({own[-1].line})" if own else ""


def _failure_message(error: Exception) -> str:
    place, notes = _place(traceback.extract_tb(error.__traceback__)[1:]), getattr(error, "__notes__", ())
    head = f"torch.export could not trace the model{place}: {type(error).__name__}: {_reason(error)}"
    return "\n".join([head, *notes])


@contextlib.contextmanager
def _ordinary_trace() -> Iterator[None]:
    """The two patches for shapes compute no values, so they serve only where their operators are recorded whole."""
    with (
        patches.dynamic_recurrent_layers(),
        patches.dynamic_max_pool1d(),
        patches.interrupted_by_autograd(TakesGradients),
    ):
        yield


@contextlib.contextmanager
def _gradient_trace(origins: OriginFinder, watcher: StateWatcher, stand_ins: StandIns) -> Iterator[None]:
    @contextlib.contextmanager
    def backward(results: Sequence[object]) -> Iterator[None]:
        try:
            with stand_ins.in_backward(results):
                yield
        except RuntimeError as error:  # the model may catch it
            watcher.lacked_gradients |= lacks_gradients(error)
            raise

    with (
        patches.traced_below_autograd(),
        patches.noted_operators(BackwardOrigins(origins).note),
        patches.watched_backward(backward),
        patches.whole_resizing(),
        patches.dynamic_pooling(),
        set_checkpoint_early_stop(False),
    ):
        yield


@contextlib.contextmanager
def _noting_fixed_sizes(origins: OriginFinder) -> Iterator[None]:
    """Adds to export's complaint about a dynamic size the lines that made sizes constant."""
    places: dict[str, None] = {}

    def report() -> None:
        running = private(torch._C, "_current_autograd_node")()
        cause = f", by PyTorch's {running.name()}" if running else ""
        places[_place(origins.stack()) + cause] = None

    try:
        with patches.reported_fixed_sizes(report):
            yield
    except UserError as error:
        if "to be a constant" in str(error):
            for place in filter(None, list(places)[:3]):
                error.add_note(f"A size became a constant{place}")
        raise


@contextlib.contextmanager
def _patched(origins: OriginFinder, branches: BranchLog, watcher: StateWatcher) -> Iterator[None]:
    stand_ins = StandIns(watcher.module)
    with (
        _noting_fixed_sizes(origins),
        patches.whole_stack_traces(origins),
        patches.true_module_paths(origins),
        patches.modules_in_bodies(origins),
        patches.kept_guard_stacks(),
        patches.reported_branches(branches.record),
        _gradient_trace(origins, watcher, stand_ins) if watcher.takes_gradients else _ordinary_trace(),
        refusing_outside_optimizers(),
        recorded_generators(),
        stand_ins.in_place(),
        patches.dynamic_block_masks(),
        patches.integer_unique_counts(),
        patches.unwritten_constants(),
        traceable_libraries(),
        patches.no_printed_graph(),
        patches.no_logged_search_for_user_code(),
        patches.no_logged_shape_errors(),
    ):
        yield


def _trace(
    watcher: StateWatcher, example: Arguments, shapes: DynamicShapes | None
) -> tuple[ExportedProgram, BranchLog]:
    def attempt(defer_guards: bool) -> tuple[ExportedProgram, BranchLog]:
        export = partial(
            torch.export.export,
            watcher.module,
            *example,
            dynamic_shapes=shapes,
            strict=False,
            prefer_deferred_runtime_asserts_over_guards=defer_guards,
        )
        branches = BranchLog()
        with (
            _patched(OriginFinder(watcher.module, sys._getframe()), branches, watcher),
            torch.set_grad_enabled(watcher.needs_grad_mode),
        ):
            return watcher.traced(export), branches

    try:
        return attempt(defer_guards=False)
    except UserError as error:
        if "Constraints violated" not in str(error) or "to be a constant" in str(error):
            raise
        # A condition that a Dim cannot state, such as divisibility, becomes a run-time check.
        return attempt(defer_guards=True)


def _trace_in_mode(
    watcher: StateWatcher, example: Arguments, shapes: DynamicShapes | None
) -> tuple[ExportedProgram, BranchLog]:
    """Finds out, and tells the watcher, whether the model takes gradients in the watcher's grad mode."""
    with contextlib.suppress(TakesGradients):
        return _trace(watcher, example, shapes)
    watcher.takes_gradients = True
    return _trace(watcher, example, shapes)


def _first_trace(
    module: torch.nn.Module, example: Arguments, shapes: DynamicShapes | None
) -> tuple[StateWatcher, tuple[ExportedProgram, BranchLog]]:
    """Traces with gradients off, unless the model takes them and leaves it to its caller to enable them."""
    off, failure = StateWatcher(module), None
    try:
        traced = _trace_in_mode(off, example, shapes)
    except RuntimeError as error:
        failure = error
    is_needed = failure is not None and lacks_gradients(failure)
    if is_needed or (torch.is_grad_enabled() and (off.lacked_gradients or may_take_gradients(module))):
        on = StateWatcher(module)
        on.takes_gradients, on.needs_grad_mode = off.takes_gradients, True
        try:
            traced_on = _trace_in_mode(on, example, shapes)
            if on.takes_gradients:
                return on, traced_on
        except Exception:
            if on.takes_gradients and (is_needed or off.lacked_gradients or not off.takes_gradients):
                raise
    if failure:
        raise failure
    return off, traced


def _export(
    module: torch.nn.Module,
    example: Arguments,
    shapes: DynamicShapes | None,
    casts: DeferredCasts | None,
    tries_small_sizes: bool,
) -> ExportedProgram:
    dims = examples.dynamic_dims(module, example, shapes)
    traced_example = examples.for_tracing(example, dims)
    watcher, (exported, branches) = _first_trace(module, traced_example, shapes)
    if may_lack_copies(exported.graph_module):
        with patches.recorded_contiguous():
            exported, branches = _trace(watcher, traced_example, shapes)
    minima = examples.stated_minima(exported, example, dims)
    notes = ExportNotes(minima, needs_grad_mode=watcher.needs_grad_mode)
    notes.attach_to(exported)  # the search for refused sizes reads them
    with casts or contextlib.nullcontext():  # these two may run the model
        watcher.check(traced_example)
        refused = find_refused_sizes(module, exported, branches) if tries_small_sizes else ()
        replace(notes, refused_sizes=refused, casts=casts).attach_to(exported)
    if isinstance(module, Function) and module.has_one_module:
        drop_wrapper_from_names(exported)
    set_private(exported, "_example_inputs", example)
    return exported


def _refuse_packed_layers(module: torch.nn.Module) -> None:
    """The layers of PyTorch's older quantiser keep their weights in objects that export cannot look into."""
    for path, layer in module.named_modules():
        kind = type(layer)
        if re.match(_PACKED_LAYERS, kind.__module__) and not kind.__name__.endswith("FloatFunctional"):
            raise UnsupportedError(
                f"tc cannot compile this model: {path or 'it'} is a quantised {kind.__name__} of torch.ao, which "
                "export cannot trace. Build the float model with --quantize, or quantise it with torchao or PT2E"
            )


def export_program(
    program: object,
    dynamic_shapes: DynamicShapes | ShapesCollection | AdditionalInputs | None = None,
    casts: DeferredCasts | None = None,
    tries_small_sizes: bool = True,
) -> ExportedProgram:
    """Exports `(module, args)` or `(module, args, kwargs)`. An `ExportedProgram` is returned as it is.

    Without `tries_small_sizes`, the caller vouches that the graph holds at the dynamic sizes 0 and 1.
    """
    if isinstance(program, ExportedProgram):
        if dynamic_shapes is not None:
            raise BuildError("an ExportedProgram has its shapes already; pass dynamic_shapes to torch.export.export")
        return program
    module, args, kwargs = examples.split_call(program)
    _refuse_packed_layers(module)
    try:
        with TRACING_LOCK, dataclass_results(module):
            if isinstance(dynamic_shapes, ShapesCollection | AdditionalInputs):
                # These know their tensors by identity, so they are resolved before any tensor is replaced.
                shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
            else:
                shapes = dynamic_shapes
            return _export(module, (args, kwargs), shapes, casts, tries_small_sizes)
    except (LostStateError, UntestedTorchError):
        raise
    except Exception as error:
        raise BuildError(_failure_message(error)) from error
