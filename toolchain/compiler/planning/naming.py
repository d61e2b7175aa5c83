"""Names kernels. A name identifies code, so launches of equal kernels share one."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from toolchain.compiler.ir import plan
from toolchain.compiler.ir.loops import Kernel, Kind
from toolchain.compiler.ir.plan import Step

MOST_WORDS = 4
_TRITON_PREFIXES = {Kind.POINTWISE: "poi", Kind.SCATTER: "poi", Kind.CONTRACTION: "tem", Kind.ATTENTION: "tem"}


def operator_word(op: str) -> str:
    """Returns an operator's word in a kernel's name, such as `relu` for `aten.relu_.default`."""
    parts = op.split(".")
    word = re.sub(r"\W", "_", parts[1] if len(parts) > 1 else parts[0], flags=re.ASCII).strip("_").lower()
    return {"scaled_dot_product_attention": "attention"}.get(word, word)


def _words(site: plan.Site, words: Mapping[str, str]) -> str:
    """Returns the middle of a kernel's name: the words of its costliest operators, in program order."""
    costs: dict[str, int] = {}
    for node, cost in site.costs:
        if cost and words[node]:
            costs[words[node]] = costs.get(words[node], 0) + cost
    chosen = sorted(costs, key=lambda word: -costs[word])[:MOST_WORDS]
    checks = ["check"] if isinstance(site, plan.Launch) and site.failures else []
    return "_".join([*(word for word in costs if word in chosen), *checks]) or "copy"


def identity(step: plan.Opaque) -> Hashable:
    """Returns all that the code compiled for an opaque launch depends on."""
    operands = tuple((buffer.dtype, len(buffer.shape), written) for buffer, written in plan.accesses(step))
    return step.code, step.call, operands, step.has_workspace


def name_kernels(
    steps: Sequence[Step], words: Mapping[str, str], device: str, names: dict[Hashable, str]
) -> tuple[tuple[Step, ...], dict[str, Kernel]]:
    """Returns the steps with their names, and each distinct kernel by name.

    `words` gives each post-grad node the word of the operator that the user called, or "" if it only moves data.
    `names` has those that earlier functions gave, and gains the new ones.
    """

    def name(step: Step) -> Step:
        if not isinstance(step, plan.Launch | plan.External):
            return step
        if isinstance(step, plan.Opaque):
            word = re.sub(r"\W", "_", step.code.name, flags=re.ASCII)
            names.setdefault(identity(step), f"{step.code.kind}_{word}_{len(names)}")
            return replace(step, name=names[identity(step)])
        if isinstance(step, plan.External):
            code, prefix = step.call, "fallback"
            names.setdefault(code, f"{prefix}_{_words(step, words)}_{len(names)}")
            return replace(step, name=names[code])
        if step.kernel not in names:
            prefix = "cpp" if device == "cpu" else f"triton_{_TRITON_PREFIXES.get(step.kernel.kind, 'red')}"
            names[step.kernel] = f"{prefix}_fused_{_words(step, words)}_{len(names)}"
        return replace(step, name=names[step.kernel])

    named = plan.map_steps(steps, name)
    used = {step.name for step in plan.walk(named) if isinstance(step, plan.Launch)}
    return named, {name: code for code, name in names.items() if isinstance(code, Kernel) and name in used}
