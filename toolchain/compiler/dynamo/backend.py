"""`torch.compile(model, backend="tc")`. A graph is built at its first call, when its real inputs are at hand."""

import contextlib
import hashlib
import logging
import re
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import fx
from torch.autograd.function import FunctionCtx
from torch.export import ExportedProgram

from toolchain.artifact.manifest import RANDOM_STATE
from toolchain.compiler import driver
from toolchain.compiler.accuracy.choice import Subject
from toolchain.compiler.codegen.build import cache
from toolchain.compiler.dynamo.calibration import check_named, check_whole, data_digest
from toolchain.compiler.dynamo.capture import capture
from toolchain.compiler.dynamo.partition import Part, partition
from toolchain.compiler.frontend.core.functionalize import stored_data
from toolchain.compiler.options import Options, Progress, as_path, calibration_data, no_progress, options_from
from toolchain.compiler.pytorch.arguments import OpValue
from toolchain.compiler.pytorch.fakes import is_wrapper, plain_tensors
from toolchain.compiler.pytorch.internals import private
from toolchain.compiler.pytorch.stacks import parse_stack
from toolchain.errors import BuildError, InputError, RunError, UnsupportedError
from toolchain.runtime.model import Model, load

_LOG = logging.getLogger("toolchain")
# Dynamo settles the device and the dynamic shapes, so those are not among the options.
_BUILD_OPTIONS = frozenset({field.name for field in fields(Options)} - {"device"} | {"provenance_level"})
_OWN_OPTIONS = frozenset({"output", "freeze", "threads", "progress"})


@dataclass(frozen=True)
class _Settings:
    """The `mode` and the `options` of `torch.compile`, checked."""

    output: Path | None
    freeze: bool
    threads: int | None
    progress: Progress
    build: Mapping[str, Any]  # keywords for `options_from`

    @staticmethod
    def of(mode: str | None, options: Mapping[str, Any]) -> "_Settings":
        known = _BUILD_OPTIONS | _OWN_OPTIONS
        if unknown := sorted(options.keys() - known):
            raise BuildError(f"the tc back end has no option {unknown[0]!r}; it takes {', '.join(sorted(known))}")
        if mode not in (None, "default", "reduce-overhead", "max-autotune"):
            raise BuildError(f"the tc back end has no mode {mode!r}; it takes 'reduce-overhead' or 'max-autotune'")
        output, freeze, progress = options.get("output"), options.get("freeze"), options.get("progress", no_progress)
        if not isinstance(freeze, bool | None):
            raise BuildError(f"freeze is False or True, not {freeze!r}")
        if not callable(progress):
            raise BuildError(f"progress is a function of (stage, done, total), not {progress!r}")
        build = {name: value for name, value in options.items() if name in _BUILD_OPTIONS}
        if mode == "max-autotune":
            build.setdefault("tune", True)
        if build.get("calibrate") is not None:
            build["calibrate"] = calibration_data(build["calibrate"])
        if freeze is None:  # weights that are inputs cannot be rounded ahead of time
            freeze = bool(build.get("quantize"))
        folder = None if output is None else as_path("output", output).absolute()
        return _Settings(folder, bool(freeze), options.get("threads"), progress, build)


class _NoBackward(torch.autograd.Function):
    """Makes a result require gradients as it would in eager, so that asking for one is an error, not a silent zero."""

    @staticmethod
    def forward(ctx: FunctionCtx, result: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: FunctionCtx, *gradients: torch.Tensor) -> NoReturn:
        raise RunError(
            'torch.compile(backend="tc") is for inference, and cannot give gradients. '
            "Train the model itself, or compile it with another back end"
        )


def _weight_versions(args: Sequence[OpValue], frozen: Sequence[int]) -> list[tuple[int, int]]:
    return [(x.data_ptr(), x._version) for k in frozen for x in plain_tensors(args[k])]


class _Variant:
    """One artifact of a graph, built for certain sizes and, if they are frozen, certain weights."""

    def __init__(self, part: Part, model: Model, args: Sequence[OpValue], frozen: Sequence[int]) -> None:
        self.model, self.frozen, self.versions = model, frozen, _weight_versions(args, frozen)
        self.weights = [args[k].detach() for k in frozen]  # held, so that no other tensor gets their addresses
        self.passed = sorted(set(range(len(args))) - set(frozen))
        written = {port.name for port in model.manifest.inputs if port.mutated}
        self.draws = model.manifest.draws_random_numbers
        self.written = [k for k, x in enumerate(part.inputs) if x.name in written]

    def has_current_weights(self, args: Sequence[OpValue]) -> bool:
        return _weight_versions(args, self.frozen) == self.versions

    def __call__(self, args: Sequence[OpValue]) -> Sequence[OpValue]:
        if self.draws:  # so that `torch.manual_seed` decides, as in eager
            self.model.seed(int(torch.randint(2**63 - 1, (), device="cpu")))
        return self.model(*[args[k] for k in self.passed])


class _CompiledPart:
    """Runs the compiled part of one graph. It builds another artifact for a call that fits none so far."""

    def __init__(self, part: Part, settings: _Settings) -> None:
        self.part, self.settings = part, settings
        self.variants: list[_Variant] = []
        self.lock = threading.Lock()
        self.differentiable = [k for k, x in enumerate(part.inputs) if x.needs_gradient]
        values = (node.meta.get("example_value") for node in part.module.graph.nodes)
        self.on_gpu = any(isinstance(x, torch.Tensor) and not x.is_cpu for x in values)

    def __call__(self, *args: OpValue) -> Sequence[object]:
        for variant in self.variants:
            if variant.has_current_weights(args):
                with contextlib.suppress(InputError):  # the sizes do not fit this variant, and nothing has run
                    return self._run(variant, args)
        limit = torch._dynamo.config.recompile_limit
        if sum(all(map(is_wrapper, variant.weights)) for variant in self.variants) >= limit:
            return self._in_pytorch(args, f"it has been built for {limit} other sizes already")
        with self.lock:
            variant = self._variant(args, self.settings.freeze and len(self.variants) < limit)
            self.variants = [variant, *self.variants]
        return self._run(variant, args)

    def _in_pytorch(self, args: Sequence[OpValue], reason: str) -> Sequence[OpValue]:
        warnings.warn(f"tc leaves a call of the graph {self._title()} to PyTorch: {reason}", stacklevel=1)
        return self.part.module(*args)

    def _run(self, variant: _Variant, args: Sequence[OpValue]) -> Sequence[OpValue]:
        try:
            results = variant(args)
        except InputError as error:
            storages = [x.untyped_storage().data_ptr() if isinstance(x, torch.Tensor) else None for x in args]
            if any(storages.count(storages[k]) > 1 for k in variant.written):
                return self._in_pytorch(args, str(error))
            raise
        if self.on_gpu:  # some results may belong on the host
            results = [x.to(output.device) if output.device else x for x, output in zip(results, self.part.outputs)]
        return self._with_autograd_marks(variant, args, results) if self.differentiable else results

    def _with_autograd_marks(
        self, variant: _Variant, args: Sequence[OpValue], results: Sequence[OpValue]
    ) -> Sequence[object]:
        """Makes the results, and the inputs that were written, require gradients where they would in eager."""
        sources = [args[k] for k in self.differentiable if args[k].requires_grad]
        for k in variant.written if torch.is_grad_enabled() else ():
            if self.part.inputs[k].needs_gradient and not (args[k].requires_grad and args[k].is_leaf):
                _NoBackward.apply(args[k], *sources[:1])
        with torch.enable_grad():
            return [
                _NoBackward.apply(x.detach(), *sources[:1]) if output.needs_gradient else x
                for x, output in zip(results, self.part.outputs)
            ]

    def _variant(self, args: Sequence[OpValue], freeze: bool) -> _Variant:
        """Builds a variant, with as many weights frozen as possible if `freeze` is set.

        A weight that the graph writes to must stay an input, or the model would not see the write. So if freezing all
        weights gives an artifact with state, only the parameters are frozen, and failing that none.
        A tensor subclass cannot be an input, so it is always frozen.
        """
        weights = [k for k, x in enumerate(self.part.inputs) if x.is_weight and (freeze or is_wrapper(args[k]))]
        parameters = [k for k in weights if self.part.inputs[k].is_parameter]
        for frozen in dict.fromkeys(map(tuple, (weights, parameters, ()))):
            model = self._build_most_general(args, frozen)
            if not (frozen and any(buffer.name != RANDOM_STATE for buffer in model.manifest.state)):
                break
            model.close()
        return _Variant(self.part, model, args, frozen)

    def _build_most_general(self, args: Sequence[OpValue], frozen: Sequence[int]) -> Model:
        """Builds with dynamic sizes and numbers if that works, and otherwise for the values in this call."""
        sizes = any(x.dynamic for x in self.part.inputs if isinstance(x.dynamic, tuple))
        numbers = any(x.dynamic is True for x in self.part.inputs)
        choices = [(sizes, numbers), (sizes, False), (False, False)]
        *general, fixed = dict.fromkeys(choices)  # without repeats
        for dynamic in general:
            try:
                return self._build(capture(self.part, args, frozen, *dynamic))
            except BuildError as error:
                _LOG.info("%s is built for fewer sizes: %s", self._title(), error)
        try:
            return self._build(capture(self.part, args, frozen, *fixed))
        except UnsupportedError as error:
            raise UnsupportedError(str(error).replace("--allow-fallback", 'options={"allow_fallback": True}')) from None

    def _build(self, exported: ExportedProgram) -> Model:
        name = f"{self._title()}-{_digest(exported, self.settings.build)}.tc"
        if self.settings.output is None:
            path = cache.entry_path("compiled", cache.content_key(name), ".tc")
        else:
            path = self.settings.output / name
        options = options_from(path, **self.settings.build)
        check_named(options.calibrate, exported)
        # The user's data go only where the user asks for them.
        subject = Subject(is_whole_model=False, stores_examples=self.settings.output is not None)
        with cache.in_use():
            driver.build(exported, path, options, progress=self.settings.progress, subject=subject)
            _LOG.info("built %s for %s", path, self._title())
            return load(path, self.settings.threads or torch.get_num_threads())

    def _title(self) -> str:
        """Names the graph after the file, the function and the line at which it starts."""
        stacks = (parse_stack(node.stack_trace or "") for node in self.part.module.graph.nodes)
        frame = next((stack[0] for stack in stacks if stack), None)
        words = re.findall(r"\w+", f"{Path(frame.file).stem} {frame.function}") if frame else ["graph"]
        return "-".join([*words, *([str(frame.line)] if frame else [])])[-120:]


def _digest(exported: ExportedProgram, options: Mapping[str, object]) -> str:
    """Hashes a program and its options. Artifacts with one digest compute the same, so processes may share them."""
    digest = hashlib.sha256()
    values = [node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder")]
    layouts = [(x.stride(), x.device) if isinstance(x, torch.Tensor) else x for x in values]
    plain = sorted((name, value) for name, value in options.items() if name != "calibrate")
    if options.get("calibrate") is not None:
        digest.update(data_digest(options["calibrate"]))
    elif options.get("max_error") is not None:
        digest.update(data_digest(exported.example_inputs))
    digest.update(repr((str(exported), layouts, private(exported, "_guards_code"), plain)).encode())
    weights = (*exported.state_dict.values(), *exported.constants.values())
    for tensor in (part for weight in weights for part in plain_tensors(weight)):
        if isinstance(tensor, torch.Tensor):
            data = stored_data(tensor.detach()).cpu().contiguous()
            digest.update(data.view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:12]


def compile_graph(
    module: fx.GraphModule,
    examples: Sequence[object],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., object]:
    """Compiles one graph from Dynamo. This is the entry point in the group `torch_dynamo_backends`."""
    settings = _Settings.of(mode, options or {})
    if settings.build.get("calibrate") is not None:
        check_whole(module)
    return partition(module, examples, lambda part: _CompiledPart(part, settings))
