"""The compiler from the imported tensor graph to the launch plan, as one list of stages.

Each stage is timed. The post-grad graph and the plan are always verified. If that fails, or if the build dumps its IR,
the IR is verified after every stage, so that an internal error names the stage that made it.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from functools import partial

from toolchain.compiler.dump import Dump
from toolchain.compiler.fusion.axes import canonicalize
from toolchain.compiler.fusion.neighbours import join_neighbours
from toolchain.compiler.fusion.scatters import fuse_scatters
from toolchain.compiler.fusion.sweep import fuse
from toolchain.compiler.ir import data, printing, verify
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.ir.plan import Plan, Step
from toolchain.compiler.lowering.expand import expand
from toolchain.compiler.lowering.steps import Lowered, lower
from toolchain.compiler.passes.causal_masks import recognise_causal_masks
from toolchain.compiler.passes.cse import merge_equal_nodes
from toolchain.compiler.passes.find_key_ranges import find_key_ranges
from toolchain.compiler.passes.fold_affine import fold_affine
from toolchain.compiler.passes.fold_constants import fold_constants
from toolchain.compiler.passes.fold_positions import fold_positions
from toolchain.compiler.passes.fold_ranges import fold_ranges
from toolchain.compiler.passes.fuse_attention import fuse_attention
from toolchain.compiler.passes.history import History
from toolchain.compiler.passes.imported.given_codes import read_given_codes
from toolchain.compiler.passes.imported.layers import hold_quantized_weights, use_quantized_kernels, weight_kind
from toolchain.compiler.passes.merge_projections import merge_projections
from toolchain.compiler.passes.narrow_biases import narrow_biases
from toolchain.compiler.passes.pack_weights import pack_weights
from toolchain.compiler.passes.pad_channels import pad_channels
from toolchain.compiler.passes.quantization.layers import embedding_names
from toolchain.compiler.passes.quantization.quantize import quantize
from toolchain.compiler.passes.quantization.request import Quantization
from toolchain.compiler.passes.rewriting import Fates, in_every_graph, prune
from toolchain.compiler.passes.simplify import simplify
from toolchain.compiler.passes.sink_weights import sink_weights
from toolchain.compiler.passes.weights_to_the_right import weights_to_the_right
from toolchain.compiler.planning.in_place import write_in_place
from toolchain.compiler.planning.linkage import Linkage
from toolchain.compiler.planning.order import checks_first
from toolchain.compiler.planning.planner import make_plan
from toolchain.compiler.planning.sharing import share_kernels
from toolchain.compiler.planning.traffic import with_traffic
from toolchain.compiler.target import Target
from toolchain.errors import InternalError, ToolchainError
from toolchain.trace.record.origins import PreGradNode


class Level(Enum):
    """The IR that a stage leaves."""

    GRAPH = "the tensor graph"
    EXPANDED = "the tensor graph in operators that map to one kernel each"
    STEPS = "steps that launch loop kernels"
    PLAN = "the launch plan"


@dataclass
class Compilation:
    """What the stages read and write. The IRs are immutable: a stage puts a new one in place of the old."""

    graph: Graph  # after the graph passes, this is the post-grad graph
    target: Target
    pre_grad: Sequence[PreGradNode] = ()
    node_prefix: str = ""  # of the post-grad nodes' names
    linkage: Linkage = field(default_factory=Linkage)
    quantization: Quantization | None = None
    fates: Fates = field(default_factory=dict)  # of the pre-grad nodes that a pass removed
    seconds: dict[str, float] = field(default_factory=dict)  # by stage
    inputs_of: dict[str, Graph] = field(default_factory=dict)  # by graph pass: the graph that it was given
    names: dict[Node, str] = field(init=False)  # of the post-grad nodes
    expanded: Graph = field(init=False)
    lowered: Lowered = field(init=False)
    steps: tuple[Step, ...] = field(init=False)
    plan: Plan = field(init=False)


@dataclass(frozen=True)
class Stage:
    name: str
    level: Level
    run: Callable[[Compilation], None]
    description: str = ""  # of a graph pass: what it did to a node, as `tc provenance` tells the user


def graph_pass(name: str, transform: Callable[[Graph, Compilation], Graph], description: str) -> Stage:
    """A stage that applies `transform` to the graph, and to the regions of its branches and loops."""

    def run(c: Compilation) -> None:
        c.inputs_of[name] = c.graph
        c.graph = in_every_graph(c.graph, lambda graph: transform(graph, c))

    return Stage(name, Level.GRAPH, run, description)


def step_pass(name: str, transform: Callable[[tuple[Step, ...], Compilation], tuple[Step, ...]]) -> Stage:
    def run(c: Compilation) -> None:
        c.steps = transform(c.steps, c)

    return Stage(name, Level.STEPS, run)


def _weights_to_the_right(graph: Graph, c: Compilation) -> Graph:
    def is_wanted(product: Node) -> bool:
        is_asked = c.quantization is not None and bool(data.parameters_of(data.leaves(product.args[1])))
        return is_asked or weight_kind(product, c.target) is not None

    return weights_to_the_right(graph, is_wanted)


def _merge_projections(graph: Graph, c: Compilation) -> Graph:
    kept = c.quantization.kept | c.quantization.tables if c.quantization else frozenset()
    return merge_projections(graph, partial(weight_kind, target=c.target), kept)


def _expand(c: Compilation) -> None:
    c.names = printing.node_names(c.graph, c.node_prefix)
    c.expanded = expand(c.graph, c.names, c.target)


def _lower(c: Compilation) -> None:
    c.lowered = lower(c.expanded, c.target.device)
    c.steps = checks_first(c.lowered.steps)


def _plan(c: Compilation) -> None:
    c.plan = make_plan(c.steps, c.lowered, c.names, c.pre_grad, c.target, c.linkage)


STAGES = (
    graph_pass("dead_code", lambda graph, c: prune(graph, c.fates), "removed, since no output depends on it"),
    graph_pass("cse", lambda graph, c: merge_equal_nodes(graph, c.fates), "merged into an equal node"),
    graph_pass("simplify", lambda graph, c: simplify(graph, c.fates), "simplified by an exact identity"),
    graph_pass(
        "weights_to_the_right", _weights_to_the_right, "it was transposed, so that its weights can be quantised"
    ),
    graph_pass(
        "hold_quantized",
        lambda graph, c: hold_quantized_weights(graph, c.target, c.fates),
        "its weights are dequantised inside the kernel",
    ),
    graph_pass("fold_constants", lambda graph, c: fold_constants(graph, c.fates), "evaluated at build time"),
    graph_pass("sink_weights", lambda graph, c: sink_weights(graph), "its weights moved into a branch or loop"),
    graph_pass(
        "hold_sunk",
        lambda graph, c: hold_quantized_weights(graph, c.target, c.fates),
        "its weights are dequantised inside the kernel, in a branch or loop",
    ),
    graph_pass(
        "fold_sunk", lambda graph, c: fold_constants(graph, c.fates), "evaluated at build time, inside a branch or loop"
    ),
    graph_pass(
        "fold_ranges", lambda graph, c: fold_ranges(graph, c.fates), "its value follows from the ranges of its operands"
    ),
    graph_pass(
        "fold_positions",
        lambda graph, c: fold_positions(graph, c.fates),
        "its index is a formula of the query and the key",
    ),
    graph_pass(
        "simplify_folded", lambda graph, c: simplify(graph, c.fates), "simplified, now that its operands are known"
    ),
    graph_pass(
        "fold_affine",
        lambda graph, c: fold_affine(graph),
        "a per-channel scale and shift went into a convolution's weights",
    ),
    graph_pass(
        "fuse_attention", lambda graph, c: fuse_attention(graph, c.target), "it became a part of one attention kernel"
    ),
    graph_pass(
        "causal_masks", lambda graph, c: recognise_causal_masks(graph, c.fates), "its causal mask became a flag"
    ),
    graph_pass(
        "find_key_ranges",
        lambda graph, c: find_key_ranges(graph, c.target),
        "it skips the keys that its mask hides at either end",
    ),
    graph_pass("merge_projections", _merge_projections, "products of the same input became one"),
    graph_pass(
        "imported_weights",
        lambda graph, c: read_given_codes(use_quantized_kernels(graph, c.target, c.fates), c.target),
        "it reads the model's quantised values as they are stored",
    ),
    graph_pass(
        "pad_channels",
        lambda graph, c: pad_channels(graph, c.target),
        "its input channels were padded to whole vectors",
    ),
    graph_pass(
        "narrow_biases",
        lambda graph, c: narrow_biases(graph, c.target),
        "its bias is stored in 16 bits, which hold it exactly",
    ),
    graph_pass(
        "quantize_weights",
        lambda graph, c: quantize(graph, c.target, c.quantization, embedding_names(c.pre_grad)),
        "it was quantised, as --quantize asked",
    ),
    graph_pass(
        "pack_weights",
        lambda graph, c: pack_weights(graph, c.target, c.linkage.tables),
        "its weights were laid out for the kernel",
    ),
    Stage("expand", Level.EXPANDED, _expand),
    Stage("lower", Level.STEPS, _lower),
    step_pass("fuse", lambda steps, c: fuse(steps)),
    step_pass("write_in_place", lambda steps, c: write_in_place(steps, c.lowered.elided)),
    step_pass("fuse_scatters", lambda steps, c: fuse_scatters(steps)),
    step_pass("canonicalize", lambda steps, c: canonicalize(steps)),
    step_pass("join_neighbours", lambda steps, c: join_neighbours(steps, c.target)),
    step_pass("count_traffic", lambda steps, c: with_traffic(steps)),
    step_pass("share_kernels", lambda steps, c: share_kernels(steps)),
    Stage("plan", Level.PLAN, _plan),
)


def run_pipeline(
    start: Compilation, stages: Sequence[Stage] = STAGES, dump: Dump | None = None, history: History | None = None
) -> Compilation:
    """The compilation after `stages`. `start` is left as it is, but for its linkage."""
    dump = dump or Dump()
    try:
        return _run(start, stages, dump, history, verify_each=dump.is_on)
    except InternalError:
        if not dump.is_on:
            _run(start, stages, dump, None, verify_each=True)  # raises at the first stage that goes wrong
        raise


def plan_graph(graph: Graph, target: Target) -> Plan:
    """Returns the plan of a graph as it is, with no graph pass."""
    return run_pipeline(Compilation(graph, target), [stage for stage in STAGES if stage.level is not Level.GRAPH]).plan


def _run(
    start: Compilation, stages: Sequence[Stage], dump: Dump, history: History | None, verify_each: bool
) -> Compilation:
    c = Compilation(start.graph, start.target, start.pre_grad, start.node_prefix, start.linkage, start.quantization)
    dump.write("imported", lambda: printing.print_graph(c.graph))
    with _blaming("the front end"):
        verify.verify_graph(c.graph)
    last_of_level = {stage.level: stage for stage in stages}
    for stage in stages:
        with _blaming(f"the pass {stage.name}"):
            began = time.perf_counter()
            stage.run(c)
            c.seconds[stage.name] = time.perf_counter() - began
            dump.write(stage.name, partial(_print, c, stage.level))
            if verify_each or (stage is last_of_level[stage.level] and stage.level in (Level.GRAPH, Level.PLAN)):
                _verify(c, stage.level)
        if history and stage.level is Level.GRAPH:
            history.after(stage.name, c.graph)
    dump.write("times", lambda: "".join(f"{1e3 * seconds:9.1f} ms  {name}\n" for name, seconds in c.seconds.items()))
    return c


@contextmanager
def _blaming(culprit: str) -> Iterator[None]:
    """Turns a bug into an `InternalError` that says where it is. Errors that are meant for the user pass through."""
    try:
        yield
    except InternalError as error:
        raise InternalError(f"in {culprit}: {error}") from error
    except (ToolchainError, MemoryError, OSError):
        raise
    except Exception as error:
        raise InternalError(f"in {culprit}: {type(error).__name__}: {error}") from error


def _print(c: Compilation, level: Level) -> str:
    if level is Level.PLAN:
        return printing.print_plan(c.plan)
    if level is Level.STEPS:
        return printing.print_steps(c.steps)
    return printing.print_graph(c.graph if level is Level.GRAPH else c.expanded)


def _verify(c: Compilation, level: Level) -> None:
    if level is Level.PLAN:
        verify.verify_plan(c.plan)
    elif level is Level.STEPS:
        verify.verify_steps(c.steps, c.lowered.inputs)
    else:
        verify.verify_graph(c.graph if level is Level.GRAPH else c.expanded)
