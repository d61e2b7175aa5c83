"""`toolchain.provenance`: from a launch to its source lines, and from a line, module or node to its launches."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import asdict

from toolchain.errors import OptionError, QueryError
from toolchain.tools.arguments import PathArgument, as_path, reporting_os_errors, search_roots
from toolchain.tools.builds import Inspection, open_build
from toolchain.tools.profile_argument import ProfileArgument, times_of
from toolchain.trace.inductor.summary import ForeignInspection
from toolchain.trace.profile.document import Attribution
from toolchain.trace.profile.torch_runs import TraceMatch
from toolchain.trace.query.annotated_source import SourceListing, annotate_sources
from toolchain.trace.query.build_view import Build
from toolchain.trace.query.fusion_boundaries import FusionBoundary, fusion_boundaries
from toolchain.trace.query.queries import Answer, ConsumerIndex, QueryKind, answer, files_named, keys_of
from toolchain.trace.record.json_io import Count, Key, Quantity
from toolchain.trace.record.launch import LaunchSummary
from toolchain.trace.record.origins import Fate, Frame, PreGradNode
from toolchain.trace.record.record import LaunchRecord, Provenance, format_stack, user_frame
from toolchain.trace.record.statements import Access


class Operation(msgspec.Struct, frozen=True):
    """One statement of a launch's kernel, at the example sizes."""

    op: str  # "load", "store", a scalar operator such as "exp", or an aggregate such as "dot"
    dtype: str
    shape: tuple[Count, ...]  # the extents of the kernel's loops that it varies over
    strides: tuple[
        int | None, ...
    ]  # of a load or a store, in elements, for each of those; null if it has no fixed step
    access: Access | None  # of a load or a store
    node: str  # the post-grad node whose work it is
    line: Frame | None  # that its time is charged to
    share: Quantity  # of the launch's time


class TracedLaunch(LaunchSummary, frozen=True):
    """A launch with the nodes that it computes."""

    stack_traces: list[str]  # that of its costliest node first
    post_grad_nodes: list[str]
    pre_grad_nodes: list[str]
    not_fused: list[FusionBoundary]
    operations: list[Operation]  # in the order of the kernel, without its constants
    attribution: Attribution  # of the operations' shares
    time_us: Quantity | None = None  # with a profile


class PassRewrite(msgspec.Struct, frozen=True):
    """What one compiler pass did to a pre-grad node."""

    name: str = msgspec.field(name="pass")
    meaning: str
    removed: tuple[str, ...]  # operators of the tensor graph
    added: tuple[str, ...]
    partners: tuple[str, ...]  # other pre-grad nodes, with which it now shares work


class TracedNode(msgspec.Struct, frozen=True):
    """A pre-grad node, and what became of it."""

    name: str
    op: str
    fate: Fate
    module: str
    line: Frame | None
    stack_trace: str
    post_grad_nodes: list[str]
    launches: list[Key]
    read_by: list[Key]  # the launches that read its value, if none computes it
    history: list[PassRewrite] | None  # null below provenance level 2
    backward: bool = False  # it is part of a gradient, and its line is that of the call which it differentiates


class KernelSource(msgspec.Struct, frozen=True):
    name: str
    language: str  # "cpp" or "triton"
    source: str


class ProvenanceResult(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that a query matches."""

    query: str
    matched: list[QueryKind]  # each way in which the query was understood
    launches: list[TracedLaunch]  # in run order
    nodes: list[TracedNode]  # the pre-grad nodes asked about
    read_by: list[Key]  # for an input or a weight: the launches that read it
    kernels: list[KernelSource]
    lacks: list[str]  # what the build cannot tell, in words
    sources: list[SourceListing] | None = None  # for a query that names a file, and with `source`
    trace: TraceMatch | None = None  # if the profile is a `torch.profiler` trace


class Explanation(NamedTuple):
    """A result with the build that it came from, which the command prints more of."""

    result: ProvenanceResult
    record: Provenance
    inspection: Inspection | ForeignInspection
    total_us: float | None  # of all launches, with a profile


def provenance(
    path: PathArgument,
    query: str | int,
    *,
    source: bool = False,
    profile: ProfileArgument | None = None,
    all: bool = False,
    code: bool = True,
    source_root: PathArgument | None = None,
    graph: int | None = None,
) -> ProvenanceResult:
    """Returns the launches and nodes that a query matches, or raises a QueryError. None of the build's code is loaded.

    path: an artifact, a trace folder, an AOTInductor `.pt2` or a TORCH_TRACE log.
    query: a key, a handle, a kernel, a node, a module, `file.py` or `file.py:LINE`.
    source: adds the source lines of the matches, with their launches.
    profile: adds times, from a saved profile, a `torch.profiler` trace or the result of `toolchain.profile`.
    all: lists whole source files, and not only the lines around the matches.
    code: includes the generated code of the matching kernels.
    source_root: where the model's sources are; by default at or above this folder or the artifact's.
    graph: which graph of a log or a package that has several, from 1.
    """
    if not isinstance(query, str | int):
        raise OptionError(f"query is a string or a handle, not {query!r}")
    return explain(as_path("path", path), str(query), source, profile, all, code, source_root, graph).result


@reporting_os_errors()
def explain(
    path: Path,
    query: str,
    source: bool,
    profile: ProfileArgument | None,
    whole_files: bool,
    code: bool,
    source_root: PathArgument | None,
    graph: int | None,
) -> Explanation:
    roots = search_roots(path, source_root)
    with open_build(path, graph, needs_record=True) as (build, inspection):
        record = build.record
        assert record is not None
        times = trace = None
        if profile is not None:
            measured = times_of(profile, build.launches, build, warns=False)
            times, record = measured.times, record.with_splits(measured.splits)
            trace = measured.trace
        try:
            found = answer(record, query)
        except QueryError as error:
            if build.is_inductor:
                raise QueryError(f"{error}\n{inspection.artifact} has no module paths to look in.") from error
            raise
        kernels = _kernels(build, inspection, found) if code else []

    files = files_named(record, query.strip().removeprefix("line:")) if found.kinds == ("line",) else set()
    sources = annotate_sources(record, found.launches, times, roots, files, whole_files) if source or files else None
    consumers = ConsumerIndex(record)
    result = ProvenanceResult(
        query=query,
        matched=list(found.kinds),
        launches=_launches(build, record, found.launches, times),
        nodes=[_node(record, consumers, node) for node in found.nodes],
        read_by=[] if found.launches else consumers.launches_reading(found.post_grad),
        kernels=kernels,
        lacks=inspection.lacks,
        sources=sources,
        trace=trace,
    )
    return Explanation(result, record, inspection, None if times is None else sum(times.values()))


def _kernels(build: Build, inspection: Inspection | ForeignInspection, found: Answer) -> list[KernelSource]:
    names = {launch.name for launch in found.launches}
    return [
        KernelSource(kernel.name, kernel.language, source)
        for kernel in inspection.kernels
        if kernel.name in names and (source := build.kernel_source(kernel.name))
    ]


def _launches(
    build: Build, record: Provenance, launches: Sequence[LaunchRecord], times: Mapping[str, float] | None
) -> list[TracedLaunch]:
    boundaries: dict[str | None, list[FusionBoundary]] = defaultdict(list)
    for boundary in fusion_boundaries(build):
        boundaries[boundary.later].append(boundary)
        boundaries[boundary.earlier].append(boundary)
    return [
        TracedLaunch(
            **asdict(build.launches[launch.key]),
            stack_traces=record.stack_traces(launch),
            post_grad_nodes=launch.nodes,
            pre_grad_nodes=[node.name for node in record.origins(launch)],
            not_fused=boundaries[launch.key],
            operations=_operations(record, launch),
            attribution="measured" if launch.key in record.splits else "estimated",
            time_us=times[launch.key] if times else None,
        )
        for launch in launches
    ]


def _operations(record: Provenance, launch: LaunchRecord) -> list[Operation]:
    rows = zip(launch.statements, launch.statement_nodes, record.statement_shares(launch))
    return [
        Operation(one.op, one.dtype, one.shape, one.strides, one.access, node, record.statement_line(launch, k), share)
        for k, (one, node, share) in enumerate(rows)
        if one.op != "const" or share
    ]


def _node(record: Provenance, consumers: ConsumerIndex, node: PreGradNode) -> TracedNode:
    keys, post_grad = keys_of(record, node.name), record.pre_to_post.get(node.name, [])
    history = None
    if record.history is not None:
        history = []
        for rewrite in record.history.get(node.name, ()):
            meaning = record.pass_descriptions.get(rewrite.name, "rewritten")
            history.append(PassRewrite(rewrite.name, meaning, rewrite.removed, rewrite.added, rewrite.partners))
    return TracedNode(
        name=node.name,
        op=node.op,
        fate=record.fates[node.name],
        module=node.module,
        line=user_frame(node.stack),
        stack_trace=format_stack(node.stack),
        post_grad_nodes=post_grad,
        launches=keys,
        read_by=consumers.launches_reading(post_grad) if post_grad and not keys else [],
        history=history,
        backward=node.backward,
    )
