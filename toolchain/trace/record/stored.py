"""provenance.json: the record as an artifact and its trace folder store it."""

from collections.abc import Mapping

import msgspec

from toolchain.errors import ArtifactError
from toolchain.trace.record import first_release
from toolchain.trace.record.json_io import Count, Handle, NewerVersionError, Quantity, decode_versioned, encode
from toolchain.trace.record.origins import Fate, Frame, PreGradNode
from toolchain.trace.record.pass_history import Rewrite
from toolchain.trace.record.record import LaunchRecord, PostGradNode, Provenance
from toolchain.trace.record.statements import RecordedFinding, Statement

RECORD_VERSION = 1


class _StoredNode(msgspec.Struct, omit_defaults=True):
    """A `PreGradNode` with its fate."""

    name: str
    op: str
    arguments: str
    result: str
    stack: Count  # a position in `stacks`
    module: str
    module_type: str
    fate: Fate
    backward: bool = False


class _StoredLaunch(msgspec.Struct, omit_defaults=True):
    name: str
    handle: Handle
    costs: dict[str, Count]  # by post-grad node
    refusals: tuple[str, ...]
    statements: Count | None = None  # a position in `statement_lists`
    statement_nodes: tuple[Count, ...] = ()  # positions in `costs`
    layouts: dict[Count, str] = msgspec.field(default_factory=dict)
    trips: Count = 1
    fixed_nanoseconds: Quantity = 0.0
    precision: str | None = None


class _StoredRecord(msgspec.Struct, omit_defaults=True):
    """Each frame, stack and list of statements is stored once, and referred to by position."""

    version: int
    frames: list[Frame]
    stacks: list[list[Count]]
    pre_grad_nodes: list[_StoredNode]
    post_grad_nodes: list[PostGradNode]
    pre_grad_graph: str
    post_grad_graph: str
    launches: list[_StoredLaunch]
    history: dict[str, tuple[Rewrite, ...]] | None = None
    pass_descriptions: dict[str, str] | None = None
    statement_lists: tuple[tuple[Statement, ...], ...] = ()
    findings: tuple[RecordedFinding, ...] = ()


def encode_record(record: Provenance) -> bytes:
    stacks: dict[tuple[Frame, ...], int] = {}
    nodes = []
    for node in record.pre_grad.values():
        stack, fate = stacks.setdefault(node.stack, len(stacks)), record.fates[node.name]
        nodes.append(
            _StoredNode(
                node.name,
                node.op,
                node.arguments,
                node.result,
                stack,
                node.module,
                node.module_type,
                fate,
                node.backward,
            )
        )
    frames: dict[Frame, int] = {}
    numbered_stacks = [[frames.setdefault(frame, len(frames)) for frame in stack] for stack in stacks]
    statement_lists: dict[tuple[Statement, ...], int] = {}
    launches = [_stored_launch(launch, statement_lists) for launch in record.launches]
    stored = _StoredRecord(
        version=RECORD_VERSION,
        frames=list(frames),
        stacks=numbered_stacks,
        pre_grad_nodes=nodes,
        post_grad_nodes=list(record.post_grad.values()),
        pre_grad_graph=record.pre_grad_text,
        post_grad_graph=record.post_grad_text,
        launches=launches,
        history=None if record.history is None else dict(record.history),
        pass_descriptions=dict(record.pass_descriptions) or None,
        statement_lists=tuple(statement_lists),
        findings=record.findings,
    )
    return encode(stored)


def _stored_launch(launch: LaunchRecord, statement_lists: dict[tuple[Statement, ...], int]) -> _StoredLaunch:
    costs = dict(launch.costs)
    positions = {node: position for position, node in enumerate(costs)}
    statements = statement_lists.setdefault(launch.statements, len(statement_lists)) if launch.statements else None
    nodes = tuple(positions[node] for node in launch.statement_nodes)
    layouts = dict(launch.layouts)
    return _StoredLaunch(
        launch.name,
        launch.handle,
        costs,
        launch.refusals,
        statements,
        nodes,
        layouts,
        launch.trips,
        launch.fixed_nanoseconds,
        launch.precision,
    )


def decode_record(text: bytes) -> Provenance:
    try:
        record = _expand(decode_versioned(text, _StoredRecord, "version", RECORD_VERSION))
        _check_findings(record)
    except NewerVersionError as error:
        raise ArtifactError(f"the provenance record {error}") from None
    except ValueError as error:
        raise ArtifactError(f"the provenance record is damaged ({error})") from error
    except IndexError as error:
        raise ArtifactError(
            "the provenance record is damaged (it refers to an unknown frame, stack or statement)"
        ) from error
    unknown = record.pre_to_post.keys() - record.pre_grad.keys()
    unknown |= record.post_to_keys.keys() - record.post_grad.keys()
    unknown |= {view for launch in record.launches for view in launch.layouts.values()} - record.post_grad.keys()
    unknown |= {finding.node for finding in record.findings} - record.pre_grad.keys()
    if unknown:
        raise ArtifactError(f"the provenance record is damaged (it refers to the unknown node {min(unknown)})")
    return record


def _expand(stored: _StoredRecord) -> Provenance:
    stacks = [tuple(stored.frames[position] for position in stack) for stack in stored.stacks]
    descriptions: Mapping[str, str] = stored.pass_descriptions or {}
    if stored.history and not descriptions:
        descriptions = first_release.PASS_DESCRIPTIONS
    return Provenance(
        pre_grad={
            node.name: PreGradNode(
                node.name,
                node.op,
                node.arguments,
                node.result,
                stacks[node.stack],
                node.module,
                node.module_type,
                node.backward,
            )
            for node in stored.pre_grad_nodes
        },
        fates={node.name: node.fate for node in stored.pre_grad_nodes},
        post_grad={node.name: node for node in stored.post_grad_nodes},
        pre_grad_text=stored.pre_grad_graph,
        post_grad_text=stored.post_grad_graph,
        launches=tuple(_expanded_launch(launch, stored) for launch in stored.launches),
        history=stored.history,
        pass_descriptions=descriptions,
        findings=stored.findings,
    )


def _expanded_launch(launch: _StoredLaunch, stored: _StoredRecord) -> LaunchRecord:
    statements = () if launch.statements is None else stored.statement_lists[launch.statements]
    if len(statements) != len(launch.statement_nodes):
        raise ValueError(f"launch {launch.handle} does not have a node for each statement")
    nodes = list(launch.costs)
    return LaunchRecord(
        launch.name,
        launch.handle,
        tuple(launch.costs.items()),
        launch.refusals,
        statements=statements,
        statement_nodes=tuple(nodes[position] for position in launch.statement_nodes),
        layouts=launch.layouts,
        trips=launch.trips,
        fixed_nanoseconds=launch.fixed_nanoseconds,
        precision=launch.precision,
    )


def _check_findings(record: Provenance) -> None:
    for finding in record.findings:
        for handle, positions in finding.statements.items():
            if max(positions, default=-1) >= len(record.launch(handle).statements):
                raise ValueError(f"a finding refers to a statement that launch {handle} lacks")
