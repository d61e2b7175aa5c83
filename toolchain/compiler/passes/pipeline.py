"""The graph passes, in order."""

from collections.abc import Callable
from functools import partial

from toolchain.compiler.dump import Dump
from toolchain.compiler.ir.graph import Graph
from toolchain.compiler.ir.printing import print_graph
from toolchain.compiler.ir.program import Program
from toolchain.compiler.ir.verify import verify_graph
from toolchain.compiler.passes.cse import merge_equal_nodes
from toolchain.compiler.passes.fold_batch_norm import fold_affine
from toolchain.compiler.passes.fold_constants import fold_constants
from toolchain.compiler.passes.fold_ranges import fold_ranges
from toolchain.compiler.passes.history import History
from toolchain.compiler.passes.merge_projections import merge_projections
from toolchain.compiler.passes.narrow_biases import narrow_biases
from toolchain.compiler.passes.pack_weights import pack_weights
from toolchain.compiler.passes.pad_channels import pad_channels
from toolchain.compiler.passes.quantize_weights import quantize_weights
from toolchain.compiler.passes.rewriting import Ledger, in_every_graph, prune
from toolchain.compiler.passes.simplify import simplify
from toolchain.compiler.passes.sink_weights import sink_weights
from toolchain.compiler.target import Target
from toolchain.trace.record.origins import Fate


def optimize(
    program: Program, target: Target, dump: Dump | None = None, history: History | None = None
) -> tuple[Graph, Ledger]:
    """The post-grad graph, and the fates of the pre-grad nodes that it no longer computes under their own name."""
    dump = dump or Dump()
    ledger: Ledger = {}
    passes: list[tuple[str, Callable[[Graph], Graph]]] = [
        ("dead_code", partial(prune, ledger=ledger)),
        ("cse", partial(merge_equal_nodes, ledger=ledger)),
        ("simplify", partial(simplify, ledger=ledger)),
        ("fold_constants", partial(fold_constants, ledger=ledger)),
        ("sink_weights", sink_weights),
        ("fold_sunk", partial(fold_constants, ledger=ledger)),
        ("fold_ranges", partial(fold_ranges, ledger=ledger)),
        ("simplify_folded", partial(simplify, ledger=ledger)),
        ("fold_affine", fold_affine),
        ("merge_projections", merge_projections),
        ("pad_channels", partial(pad_channels, target=target)),
        ("narrow_biases", partial(narrow_biases, target=target)),
        ("quantize_weights", partial(quantize_weights, target=target)),
        ("pack_weights", partial(pack_weights, target=target)),
    ]
    graph = program.graph
    dump("imported", partial(print_graph, graph))
    verify_graph(graph)
    if history:
        history.begin(program)
    for name, transform in passes:
        graph = in_every_graph(graph, transform)
        if history:
            history.after(name, graph)
        dump(name, partial(print_graph, graph))
    verify_graph(graph, "the graph passes")
    present = {name for node in graph.walk() for name in node.origins}
    fates = {name: fate for name, fate in ledger.items() if name not in present or fate is Fate.MERGED}
    return graph, {**fates, **program.fates}
