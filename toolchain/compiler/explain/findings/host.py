"""Findings about what a run needs besides its kernels: the host, PyTorch, and memory for any size."""

from collections.abc import Iterator

from toolchain.compiler.explain import estimates
from toolchain.compiler.explain.findings.evidence import ALWAYS, Evidence
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import loops, sym
from toolchain.compiler.ir.plan import Callback, Launch
from toolchain.trace.record.operators import operator_name
from toolchain.trace.record.statements import RecordedFinding

_LARGEST_BOUND = 2**62
_ADVICE_FOR_WAITS = (
    (g.ReadSize, "Keep the value in a tensor, and the shapes fixed: use `torch.where` or a mask, and not the value."),
    (g.Cond, "If both branches are cheap, compute both and choose with `torch.where`."),
    (g.While, "Loop a fixed number of times, and use `torch.where` to hold the result once the condition fails."),
)


def host_waits(evidence: Evidence) -> Iterator[RecordedFinding]:
    """On a GPU, each wait empties the queue, and any wait keeps the whole run from being replayed as a graph."""
    if evidence.device != "cuda":
        return
    waits = [(node, advice) for node in evidence.names for kind, advice in _ADVICE_FOR_WAITS if type(node.op) is kind]
    unrecorded = estimates.UNRECORDED_LAUNCH * sum(launch.trips for launch in evidence.record.launches)
    for node, advice in waits:
        if origin := evidence.origin(node):
            name = operator_name(evidence.operator(origin))
            message = f"`{name}` makes the host wait for the GPU, so the run cannot be replayed as one CUDA graph."
            waited_for = evidence.statements(node.op.test.nodes if isinstance(node.op, g.While) else node.args)
            cost = estimates.HOST_WAIT + unrecorded / len(waits)
            yield RecordedFinding("host_wait", origin, message, advice, waited_for, ALWAYS, 0.0, cost)


def fallbacks(evidence: Evidence) -> Iterator[RecordedFinding]:
    for site in evidence.plan.sites():
        if isinstance(site, Callback):
            origin = evidence.record.charged_origins(site.costs[0][0])[0]
            message = (
                f"{evidence.operator(origin)} runs in PyTorch, so it fuses with nothing and the artifact needs torch."
            )
            advice = "Write it in the operators that `tc ops` lists, or move it outside the model."
            yield RecordedFinding("fallback", origin, message, advice, {site.handle: ()}, ALWAYS)


def unbounded_dimensions(evidence: Evidence) -> Iterator[RecordedFinding]:
    """The cost is that of the launches which reduce rows of that length: they are compiled for the longest rows."""
    for symbol in (binding.symbol for binding in evidence.sizes.bindings if binding.symbol.hi >= _LARGEST_BOUND):
        users = [(site, launch) for site, launch in evidence.launches() if symbol.name in sym.names(*site.sizes)]
        slowed = [(site, launch) for site, launch in users if _has_rows_of(site, symbol.name)]
        for _, launch in sorted(slowed or users, key=lambda pair: -pair[1].estimate_us)[:1]:
            if node := evidence.record.costliest_node(launch):
                message = f"The size {symbol.name} has no upper bound, so neither has the memory that a call may take."
                if slowed:
                    message += " Rows of that length are also compiled as if none fitted in the cache."
                advice = f"Give it one: `Dim({symbol.name!r}, max=N)`, or a range such as `1..512` after `--dynamic`."
                statements = {site.handle: () for site, _ in slowed} or {launch.handle: ()}
                part = 1.0 if slowed else 0.0
                yield RecordedFinding("unbounded_dimension", node.name, message, advice, {**statements}, ALWAYS, part)


def _has_rows_of(launch: Launch, symbol: str) -> bool:
    kernel = launch.kernel
    own = {f"n{k}" for k, size in enumerate(launch.sizes) if symbol in sym.names(size)}
    lengths = sym.names(*(axis.extent for axis in kernel.with_role(loops.Role.REDUCE)))
    return kernel.kind is loops.Kind.REDUCTION and any(e.inner for e in kernel.effects) and not own.isdisjoint(lengths)
