"""What Inductor wrote about one compiled graph, and the provenance record that follows from it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from toolchain.trace.inductor.text import parse_graph, parse_stack
from toolchain.trace.record.origins import Fate, PreGradNode
from toolchain.trace.record.record import LaunchRecord, PostGradNode, Provenance

_HEAVY = re.compile(r"mm\b|mm_|matmul|linear|conv(?!ert)|attention")


@dataclass(frozen=True)
class Parts:
    """A package has no graphs, and maps kernels straight to pre-grad nodes."""

    label: str  # tells the graphs of one file apart
    kernel_to_post: Mapping[str, Sequence[str]]  # by key
    stack_traces: Mapping[str, Sequence[str]]  # by key
    post_to_pre: Mapping[str, Sequence[str]] = field(default_factory=dict)
    kernel_to_pre: Mapping[str, Sequence[str]] = field(default_factory=dict)
    pre_grad_text: str = ""
    post_grad_text: str = ""
    code: str = ""  # the wrapper and the kernels
    device: str | None = None
    arch: str | None = None
    torch_version: str | None = None


def name_lists(data: Any) -> dict[str, list[str]]:
    """Checks the shape that all of Inductor's maps have."""
    if not all(isinstance(names, list) and all(isinstance(name, str) for name in names) for names in data.values()):
        raise ValueError("a map holds something other than lists of names")
    return dict(data)


def to_record(parts: Parts) -> Provenance:
    post_grad = _post_grad(parts)
    launches = tuple(sorted(_launches(parts), key=lambda launch: launch.handle))
    nodes = parse_graph(parts.pre_grad_text)
    record = Provenance({}, {}, post_grad, parts.pre_grad_text, parts.post_grad_text, launches)
    for launch in launches:
        for name in launch.pre_grad or (origin for node in launch.nodes for origin in post_grad[node].origins):
            nodes[name] = _with_stack(nodes.get(name) or _bare(name), launch)
    computed = {name for launch in launches for name in launch.pre_grad}
    computed |= {origin for name in record.post_to_keys for origin in post_grad[name].origins}
    nodes |= {name: _bare(name) for name in record.pre_to_post if name not in nodes}
    return replace(
        record, pre_grad=nodes, fates={name: Fate.COMPUTED if name in computed else Fate.UNKNOWN for name in nodes}
    )


def _post_grad(parts: Parts) -> dict[str, PostGradNode]:
    launched = (name for names in parts.kernel_to_post.values() for name in names)
    names = dict.fromkeys([*parse_graph(parts.post_grad_text), *parts.post_to_pre, *launched])
    return {name: PostGradNode(name, _stem(name), tuple(parts.post_to_pre.get(name, ()))) for name in names}


def _launches(parts: Parts) -> list[LaunchRecord]:
    """No costs are recorded, so a product outweighs all else and the rest weigh the same."""
    launches = []
    for position, key in enumerate({**parts.kernel_to_post, **parts.stack_traces}, 1):
        numbered = re.fullmatch(r"(.+):([0-9]{1,9})", key)
        name, handle = (numbered[1], int(numbered[2])) if numbered else (key, position)
        costs = {node: 1000 if _HEAVY.search(node) else 1 for node in parts.kernel_to_post.get(key, ())}
        stacks = dict.fromkeys(stack for text in parts.stack_traces.get(key, ()) if (stack := parse_stack(text)))
        pre_grad = tuple(dict.fromkeys(parts.kernel_to_pre.get(key, ())))
        launches.append(LaunchRecord(name, handle, tuple(costs.items()), (), tuple(stacks), pre_grad))
    return launches


def _stem(name: str) -> str:
    return re.sub(r"_[0-9]+$", "", name)


def _bare(name: str) -> PreGradNode:
    return PreGradNode(name, _stem(name), "", "", (), "", "")


def _with_stack(node: PreGradNode, launch: LaunchRecord) -> PreGradNode:
    """Stacks are listed for a launch as a whole, and the graph shows a node's innermost frame at most."""
    own = [(frame.file, frame.line) for frame in node.stack[-1:]]
    fitting = [stack for stack in launch.stacks if own in ([], [(stack[-1].file, stack[-1].line)])]
    return replace(node, stack=fitting[0]) if len(fitting) == 1 and len(node.stack) < 2 else node
