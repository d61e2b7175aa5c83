"""Lists the launches of an Inductor build in run order, each with its post-grad nodes.

Inductor's maps are keyed by `name:handle`. Older releases key them by name alone, so that all calls of one kernel or
library function share an entry, and some library calls have none. The wrapper then says what is launched, and the
nodes are divided among its calls.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from toolchain.trace.inductor.compiled_graph import CompiledGraph
from toolchain.trace.inductor.text import parse_graph
from toolchain.trace.inductor.wrapper import WrapperCall, wrapper_calls

_KEY = re.compile(r"(.+):([0-9]{1,9})")
_LIBRARY_PREFIX = re.compile(r"extern_kernels\.|aoti_torch_((cpu|cuda|xpu|mps)_)?|(torch\.ops\.\w+|aten)\.")


@dataclass
class LaunchSite:
    name: str
    handle: int
    map_key: str  # its key in Inductor's maps
    source_nodes: tuple[str, ...] = ()  # the pre-grad nodes that the wrapper's comment names
    region: str = ""  # the subgraph that it is in
    nodes: list[str] = field(default_factory=list)  # post-grad


def is_library_call(name: str) -> bool:
    return bool(_LIBRARY_PREFIX.match(name))


def launch_sites(compiled: CompiledGraph) -> list[LaunchSite]:
    calls = wrapper_calls(compiled.code)
    keys = list({**compiled.kernel_to_post, **compiled.stack_traces})
    if any(map(_KEY.fullmatch, keys)) or any(call.handle for call in calls):
        sites = _with_handles(calls, keys)
    else:
        sites = _without_handles(calls, compiled.kernel_to_post if calls else keys)
    _NodeAssignment(compiled).assign(sites)
    return sites


def _with_handles(calls: Sequence[WrapperCall], keys: Sequence[str]) -> list[LaunchSite]:
    """Returns the sites in the wrapper's order. Inductor's handles count them in the order of generation instead."""
    mapped = [LaunchSite(key[1], int(key[2]), key[0]) for key in map(_KEY.fullmatch, keys) if key]
    mapped.sort(key=lambda site: site.handle)
    if not any(call.handle for call in calls):
        return mapped
    last_handle = max([site.handle for site in mapped] + [call.handle or 0 for call in calls])
    mapped_names = {site.name for site in mapped}
    sites: dict[str, LaunchSite] = {}
    for call in calls:
        handle = call.handle
        if handle is None:
            if call.name in mapped_names:  # the maps list it already, under a handle that the wrapper leaves out
                continue
            handle = last_handle = last_handle + 1
        key = f"{call.name}:{handle}"
        sites.setdefault(key, LaunchSite(call.name, handle, key, call.source_nodes, call.region))
    return [*sites.values(), *(site for site in mapped if site.map_key not in sites)]


def _without_handles(calls: Sequence[WrapperCall], mapped_names: Iterable[str]) -> list[LaunchSite]:
    """Numbers the calls in run order. A kernel of the maps whose call was not recognised comes last."""
    called = {call.name for call in calls}
    calls = [*calls, *(WrapperCall(name, None) for name in mapped_names if name not in called)]
    return [LaunchSite(call.name, k, call.name, call.source_nodes, call.region) for k, call in enumerate(calls, 1)]


class _NodeAssignment:
    """Gives each launch site its post-grad nodes."""

    def __init__(self, compiled: CompiledGraph) -> None:
        self._compiled = compiled
        graph = parse_graph(compiled.post_grad_text)
        mapped = [node for nodes in compiled.kernel_to_post.values() for node in nodes]
        # The operator of each node, in graph order. Without the graph, a node's name tells its operator.
        self._operators = {
            node: operator_name(
                graph[node].op if node in graph else re.sub(r"(_default|_tensor)?(_[0-9]+)?$", "", node)
            )
            for node in [*graph, *compiled.post_to_pre, *mapped]
        }
        self._positions = {node: position for position, node in enumerate(self._operators)}

    def assign(self, sites: Sequence[LaunchSite]) -> None:
        sharing: dict[str, list[LaunchSite]] = defaultdict(list)
        for site in sites:
            sharing[site.map_key].append(site)
        library_calls = []
        for key, group in sharing.items():
            nodes = list(dict.fromkeys(self._compiled.kernel_to_post.get(key, ())))
            if is_library_call(key) and not (nodes and _KEY.fullmatch(key)):
                library_calls += group
            elif len(group) == 1:
                group[0].nodes = nodes
            else:
                self._divide(nodes, group)
        self._match_operators(library_calls, self._unassigned(sites))
        generated = [site for site in sites if not _KEY.fullmatch(site.map_key) and not is_library_call(site.name)]
        self._complete(generated, self._unassigned(sites))

    def _divide(self, nodes: Sequence[str], calls: Sequence[LaunchSite]) -> None:
        """Divides a kernel's nodes among its calls: by the wrapper's comments, or else evenly, in graph order."""
        by_operator: dict[str, list[str]] = defaultdict(list)
        for node in sorted(nodes, key=self._positions.__getitem__):
            naming = [call for call in calls if self._is_named(node, call)]
            for call in naming:
                call.nodes.append(node)
            if not naming:
                kind = re.sub("[0-9]+", "", self._operators[node])  # a weight's name holds the number of its layer
                by_operator[kind].append(node)
        for same in by_operator.values():
            count, rest = divmod(len(same), len(calls))
            for position, call in enumerate(calls):
                call.nodes += same if rest else same[position * count : (position + 1) * count]

    def _match_operators(self, calls: Sequence[LaunchSite], unassigned: Mapping[str, list[str]]) -> None:
        """Gives each library call one node of its operator: one that its comment names, or else the first."""
        for call in calls:
            candidates = unassigned.get(operator_name(call.name), [])
            if candidates:
                node = next((node for node in candidates if self._is_named(node, call)), candidates[0])
                candidates.remove(node)
                call.nodes = [node]
        unmatched: dict[str, list[LaunchSite]] = defaultdict(list)
        for call in calls:
            if not call.nodes:
                unmatched[call.map_key].append(call)
        for key, group in unmatched.items():
            self._divide(self._compiled.kernel_to_post.get(key, ()), group)

    def _complete(self, kernels: Sequence[LaunchSite], unassigned: Mapping[str, list[str]]) -> None:
        """Adds the nodes that old maps leave out of a kernel. They are found from the operators in its name."""
        for operator, nodes in unassigned.items():
            fitting = [kernel for kernel in kernels if f"_{operator}_" in kernel.name.partition("fused")[2]]
            for node in nodes:
                owners = [kernel for kernel in fitting if self._is_named(node, kernel)] or fitting
                if len(owners) == 1:
                    owners[0].nodes.append(node)

    def _unassigned(self, sites: Sequence[LaunchSite]) -> dict[str, list[str]]:
        """Returns the nodes that no launch has yet, by operator, in graph order."""
        assigned = {node for site in sites for node in site.nodes}
        by_operator: dict[str, list[str]] = defaultdict(list)
        for node, operator in self._operators.items():
            if node not in assigned:
                by_operator[operator].append(node)
        return by_operator

    def _is_named(self, node: str, call: LaunchSite) -> bool:
        return any(origin in call.source_nodes for origin in self._compiled.post_to_pre.get(node, ()))


def operator_name(name: str) -> str:
    """Returns `mm` for `aten.mm.default`, `extern_kernels.mm` or `aoti_torch_cuda_mm_out`."""
    if prefix := _LIBRARY_PREFIX.match(name):
        name = name[prefix.end() :]
    elif "." in name:  # a graph's operator in another namespace, such as `mkldnn._linear_pointwise.default`
        name = name.partition(".")[2]
    return name.partition(".")[0].removesuffix("_out").strip("_")
