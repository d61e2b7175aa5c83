"""Adds to a provenance record what explains its cost."""

from collections.abc import Mapping
from dataclasses import replace

from toolchain.compiler.codegen.sizes import analyse_sizes
from toolchain.compiler.explain.findings.evidence import Evidence
from toolchain.compiler.explain.findings.rules import find
from toolchain.compiler.explain.line_tables import with_line_tables
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.plan import Plan
from toolchain.compiler.ir.program import Program
from toolchain.compiler.passes.weights import is_plain_view
from toolchain.compiler.target import Target
from toolchain.trace.record.record import Provenance


def explained(
    record: Provenance, program: Program, names: Mapping[Node, str], plan: Plan, target: Target
) -> Provenance:
    """Returns the record with its line tables and findings. `names` has every post-grad node, in order."""
    sizes = analyse_sizes(program, plan)
    views = frozenset(name for node, name in names.items() if is_plain_view(node))
    record = replace(record, launches=with_line_tables(record, plan, sizes, target.device, views))
    return replace(record, findings=find(Evidence(record, names, plan, sizes, target.device)))
