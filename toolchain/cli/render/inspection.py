"""The text that `tc inspect` prints, parts of which other commands print too."""

from collections.abc import Mapping, Sequence

from toolchain.artifact.manifest import Function, Port
from toolchain.cli.render.findings import print_findings
from toolchain.cli.render.output import Column, Printer
from toolchain.cli.render.quantization import quantization_fields
from toolchain.tools.builds import Inspection
from toolchain.trace import units
from toolchain.trace.inductor.summary import ForeignInspection, ForeignPort
from toolchain.trace.record.launch import LaunchSummary

_FORMATS = {
    "aotinductor": "an AOTInductor package",
    "torch_trace": "a TORCH_TRACE log",
    "trace_folder": "a trace folder",
}
_NAMED_ROWS = (Column("", style="cyan"), Column(""), Column(""))
_LAUNCH_COLUMNS = (
    Column("time", right=True),
    Column("work", right=True),
    Column("moved", right=True),
    Column("precision", wraps=True),
    Column("launch", style="cyan"),
    Column("module", wraps=True),
    Column("line", style="green", wraps=True),
    Column("resources", style="dim", wraps=True),
)


def print_inspection(build: Inspection | ForeignInspection) -> None:
    out = Printer()
    out.fields(overview(build) if isinstance(build, Inspection) else _foreign_overview(build))
    if isinstance(build, Inspection) and len(build.functions) > 1:
        for function in build.functions:
            launches = [build.launches[handle - 1] for handle in function.handles]
            _print_function(out, function, launches, f" of {function.name}")
    else:
        _print_function(out, build, build.launches, "")
    if isinstance(build, Inspection):
        if build.state:
            out.heading("State")
            out.table(_NAMED_ROWS, [[one.name, units.tensor(one.dtype, one.shape), ""] for one in build.state], "  ")
        print_findings(out, build.findings)
    print_lacks(out, build)


def _print_function(
    out: Printer, call: Inspection | ForeignInspection | Function, launches: Sequence[LaunchSummary], whose: str
) -> None:
    for title, ports in (("Inputs", call.inputs), ("Outputs", call.outputs)):
        if ports:
            out.heading(title + whose)
            rows = [[port.name, units.tensor(port.dtype, port.shape), _port_note(port)] for port in ports]
            out.table(_NAMED_ROWS, rows, "  ")
    if call.symbols:
        out.heading(f"Dynamic sizes{whose} (the other figures are for the example's)")
        rows = []
        for symbol in call.symbols:
            note = "depends on the data" if symbol.from_data else f"example {symbol.example}"
            rows.append([symbol.name, units.size_range(symbol.min, symbol.max), note])
        out.table(_NAMED_ROWS, rows, "  ")
    out.heading("Launches" + whose)
    print_launches(out, launches)


def _port_note(port: Port | ForeignPort) -> str:
    notes = ["mutated"] if port.mutated else []
    if isinstance(port, Port) and port.optional:
        notes.append("optional")
    return ", ".join(notes)


def overview(build: Inspection) -> list[tuple[str, str]]:
    traits = [build.arch]
    if build.tf32:
        traits.append("TF32")
    if build.math == "fast":
        traits.append("fast math")
    if build.quantize:
        traits.append(f"{build.quantize} weights" if build.quantize in ("int8", "int4") else build.quantize)
    if build.replaceable:
        traits.append("replaceable weights")
    arena_bytes = max(function.arena_bytes for function in build.functions)
    launches, kernels = units.counted(len(build.launches), "launch"), units.counted(len(build.kernels), "kernel")
    work = units.flops(sum(launch.flops or 0 for launch in build.launches))
    memory = {"of weights": build.weight_bytes, "arena": arena_bytes, "of state": build.state_bytes}
    return [
        ("artifact", f"{build.artifact}, {units.size(build.file_bytes)}"),
        ("device", f"{build.device} ({', '.join(traits)}) on {build.machine}"),
        ("functions", ", ".join(function.name for function in build.functions) if len(build.functions) > 1 else ""),
        *quantization_fields(build.quantization),
        ("work", f"{launches} of {kernels}, {work}"),
        ("memory", ", ".join(f"{units.size(count)} {label}" for label, count in memory.items() if count)),
        ("runtime", f"needs PyTorch, for {', '.join(build.fallback_ops)}" if build.needs_pytorch else "standalone"),
        (
            "built by",
            f"{_versions(build.producer)}; format {build.format_version}, provenance level {build.provenance}",
        ),
    ]


def _foreign_overview(build: ForeignInspection) -> list[tuple[str, str]]:
    kernels = units.counted(len(build.kernels), "generated kernel")
    calls = units.counted(sum(launch.kind == "library" for launch in build.launches), "library call")
    return [
        ("build", f"{build.artifact}, {_FORMATS[build.format]}"),
        ("device", (build.device or "") + (f" ({build.arch})" if build.arch else "")),
        ("work", f"{units.counted(len(build.launches), 'launch')}: {kernels}, {calls}"),
        ("memory", "" if build.weight_bytes is None else f"{units.size(build.weight_bytes)} of weights"),
        ("built by", _versions(build.producer)),
    ]


def _versions(producer: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in producer.items())


def print_launches(
    out: Printer, launches: Sequence[LaunchSummary], times_us: Mapping[str, float] | None = None
) -> None:
    rows = [
        [
            units.duration(times_us[launch.key]) if times_us else "",
            "" if launch.flops is None else units.flops(launch.flops),
            "" if launch.bytes is None else units.size(launch.bytes),
            launch.precision or "",
            launch.key,
            units.module(launch.module),
            units.location(launch.line, launch.backward),
            units.resources(launch),
        ]
        for launch in launches
    ]
    out.table(_LAUNCH_COLUMNS, rows)


def print_lacks(out: Printer, build: Inspection | ForeignInspection) -> None:
    """Prints what a build that is no tc artifact cannot tell, and which other graphs its file holds."""
    if isinstance(build, Inspection):
        return
    out.line()
    out.paragraph(f"{build.artifact} lacks: {'; '.join(build.lacks)}.", style="dim")
    if build.graphs and len(build.graphs) > 1:
        out.paragraph(f"This is graph {build.graph}. --graph N picks another:", style="dim")
        for number, label in enumerate(build.graphs, 1):
            out.line((f"  {number}: {label}", "dim"))
