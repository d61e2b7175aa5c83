"""Makes a provenance record from what Inductor wrote about one graph."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from toolchain.trace.inductor.compiled_graph import CompiledGraph
from toolchain.trace.inductor.launches import LaunchSite, is_library_call, launch_sites, operator_name
from toolchain.trace.inductor.text import parse_graph, parse_stack
from toolchain.trace.record.origins import Fate, Frame, PreGradNode
from toolchain.trace.record.record import LaunchRecord, PostGradNode, Provenance

_HEAVY = re.compile(r"mm\b|mm_|matmul|linear|conv(?!ert)|attention")
# For a kind of library call, how the model's source spells it.
_CALLS = (("attention", r"_attention\("), ("conv", r"conv\w*\("), ("mm|linear", r"(mm|matmul|einsum|linear)\(| @ "))

_Stack = tuple[Frame, ...]


def to_record(compiled: CompiledGraph) -> Provenance:
    post_grad = _post_grad(compiled)
    nodes = parse_graph(compiled.pre_grad_text)
    sites = launch_sites(compiled)
    uses = Counter(site.map_key for site in sites)
    launches = tuple(_launch(compiled, site, uses[site.map_key] > 1, nodes) for site in sites)
    record = Provenance({}, {}, post_grad, compiled.pre_grad_text, compiled.post_grad_text, launches)
    for launch in launches:
        for name in launch.pre_grad or (origin for node in launch.nodes for origin in post_grad[node].origins):
            nodes[name] = _with_stack(nodes.get(name) or _node_from_name(name), launch)
    computed = {name for launch in launches for name in launch.pre_grad}
    computed |= {origin for name in record.post_to_keys for origin in post_grad[name].origins}
    nodes |= {name: _node_from_name(name) for name in record.pre_to_post if name not in nodes}
    return replace(
        record, pre_grad=nodes, fates={name: Fate.COMPUTED if name in computed else Fate.UNKNOWN for name in nodes}
    )


def _post_grad(compiled: CompiledGraph) -> dict[str, PostGradNode]:
    launched = (name for names in compiled.kernel_to_post.values() for name in names)
    names = dict.fromkeys([*parse_graph(compiled.post_grad_text), *compiled.post_to_pre, *launched])
    return {name: PostGradNode(name, _unnumbered(name), tuple(compiled.post_to_pre.get(name, ()))) for name in names}


def _launch(
    compiled: CompiledGraph, site: LaunchSite, is_shared: bool, graph: Mapping[str, PreGradNode]
) -> LaunchRecord:
    """Inductor records no costs, so a matrix product outweighs all else and the other nodes weigh the same."""
    costs = tuple((node, 1000 if _HEAVY.search(node) else 1) for node in site.nodes)
    stacks = [stack for text in compiled.stack_traces.get(site.map_key, ()) if (stack := parse_stack(text))]
    pre_grad = tuple(dict.fromkeys(compiled.kernel_to_pre.get(site.map_key, ())))
    if is_shared:  # the entry covers every call of the kernel, so keep what belongs to this call's nodes
        origins = [graph[name] for node in site.nodes for name in compiled.post_to_pre.get(node, ()) if name in graph]
        lines = {(frame.file, frame.line) for origin in origins for frame in origin.stack}
        stacks = [stack for stack in stacks if (stack[-1].file, stack[-1].line) in lines] or stacks
    stacks = list(dict.fromkeys(stacks))
    charged = _operator_stacks(compiled, site, stacks, graph) if is_library_call(site.name) else stacks
    shares = tuple((stack in charged) / len(charged) for stack in stacks)
    return LaunchRecord(site.name, site.handle, costs, (), tuple(stacks), pre_grad, shares)


def _operator_stacks(
    compiled: CompiledGraph, site: LaunchSite, stacks: list[_Stack], graph: Mapping[str, PreGradNode]
) -> list[_Stack]:
    """Returns the stacks of a library call's operator. Inductor also lists those of the views that it reads through.

    A package has no graph, so there the source text has to tell.
    """
    own = [node for node in site.nodes if operator_name(site.name) in node]
    origins = [graph[name] for node in own for name in compiled.post_to_pre.get(node, ()) if name in graph]
    lines = {(frame.file, frame.line) for origin in origins for frame in origin.stack[-1:]}
    by_graph = [stack for stack in stacks if (stack[-1].file, stack[-1].line) in lines]
    call = next((call for kind, call in _CALLS if re.search(kind, site.name)), None)
    return by_graph or [stack for stack in stacks if call and re.search(call, stack[-1].text)][:1] or stacks


def _unnumbered(name: str) -> str:
    return re.sub(r"_[0-9]+$", "", name)


def _node_from_name(name: str) -> PreGradNode:
    return PreGradNode(name, _unnumbered(name), "", "", (), "", "")


def _with_stack(node: PreGradNode, launch: LaunchRecord) -> PreGradNode:
    """Gives a node its whole stack, if just one of its launch's stacks ends in the frame that the graph shows."""
    own = [(frame.file, frame.line) for frame in node.stack[-1:]]
    fitting = [stack for stack in launch.stacks if own in ([], [(stack[-1].file, stack[-1].line)])]
    return replace(node, stack=fitting[0]) if len(fitting) == 1 and len(node.stack) < 2 else node
