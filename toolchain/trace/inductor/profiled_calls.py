"""Lists the kernels and operators of a `torch.profiler` trace in order, under the names of Inductor's launches."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType

from toolchain.trace.inductor.launches import is_library_call, operator_name
from toolchain.trace.profile.torch_events import DeviceWork, HostEvent, TorchTrace, walk
from toolchain.trace.profile.torch_runs import RUN_EVENT, Call

_GENERATED = re.compile(r"(?:graph_[0-9]+_)?((?:cpp|triton)_\w*)")
_OPERATOR = re.compile(r"aoti_torch_\w+|\w+::\w+(:[0-9]+)?|\w+:[0-9]+")  # the last is a launch of a tc artifact
_GRAPH_CALL = "## Call CompiledFxGraph"
_REGION = "Torch-Compiled Region"
# Functions of Inductor's that call an operator of another name.
_CALLED = MappingProxyType({"bias_addmm": "addmm", "mm_dtype": "mm", "bmm_dtype": "bmm", "conv1x1_via_mm": "matmul"})


@dataclass(frozen=True, eq=False)
class NamedCall:
    name: str | None  # as `launch_name` gives it; None for a library's kernel whose operator the trace does not show
    call: Call


@dataclass
class Stretch:
    """Calls that follow one another in one thread."""

    is_graph: bool  # they are one call of a graph that `torch.compile` made. AOTInductor does not mark its runs
    compile_id: str | None = None
    calls: list[NamedCall] = field(default_factory=list)


def is_generated(name: str | None) -> bool:
    return bool(name and _GENERATED.fullmatch(name))


def launch_name(name: str) -> str:
    """Returns the name that a launch of the wrapper shares with its event."""
    if generated := _GENERATED.fullmatch(name):
        return generated[1]
    if name.startswith("aoti_torch_"):  # kept apart, so that eager PyTorch's operators are not taken for these
        return name
    if "::" in name or is_library_call(name):
        operator = operator_name(name.replace("::", "."))
        return _CALLED.get(operator, operator)
    return re.sub(r"_[0-9]+$", "", name)  # a user's Triton kernel, which the wrapper numbers


def list_calls(trace: TorchTrace, names: Collection[str], on_device: bool) -> list[Stretch]:
    """`names` are those of the build's launches. An operator inside another is part of it, and is not listed."""
    stretches: list[Stretch] = []
    for thread in trace.threads:
        stretches.append(Stretch(is_graph=False))
        waiting: list[tuple[HostEvent, Stretch, str | None]] = [(one, stretches[-1], None) for one in reversed(thread)]
        while waiting:
            event, stretch, compile_id = waiting.pop()
            if _is_call(event, names):
                name = launch_name(event.name)
                is_on_host = not on_device or name.startswith("cpp_")
                call = Call.on_host(event) if is_on_host else Call.on_device(event.name, event.all_work())
                stretch.calls.append(NamedCall(name, call))
                continue
            if event.name.startswith(_REGION):
                compile_id = event.name.removeprefix(_REGION).strip(": ") or None
            if event.name.startswith(_GRAPH_CALL):
                stretches.append(stretch := Stretch(True, compile_id))
            if on_device:
                stretch.calls += _bare_kernels(event.queued, names)
            waiting += [(inner, stretch, compile_id) for inner in reversed(event.children)]
    return stretches


def _is_call(event: HostEvent, names: Collection[str]) -> bool:
    """An operator that only wraps compiled code is no call itself."""
    if not event.is_operator or event.name == RUN_EVENT:
        return False
    if _OPERATOR.fullmatch(event.name):
        return not any(is_generated(one.name) or one.name.startswith(_GRAPH_CALL) for one in walk(event.children))
    return is_generated(event.name) or launch_name(event.name) in names


def _bare_kernels(work: Sequence[DeviceWork], names: Collection[str]) -> Iterator[NamedCall]:
    """Yields work that no operator queued, as in AOTInductor or a CUDA graph. A fill or a copy is named as it is."""
    for one in work:
        name = launch_name(one.name) if one.name.isidentifier() or not one.is_kernel else None
        is_known = is_generated(name) or name in names or not one.is_kernel
        yield NamedCall(name if is_known else None, Call.on_device(one.name, [one]))
