"""`Scope`: the context in which one FX graph, or one subgraph of a higher-order operator, is lowered."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import fx

from toolchain.compiler.frontend.core.symbols import SizeEnv
from toolchain.compiler.frontend.import_log import ImportLog
from toolchain.compiler.pytorch.arguments import OpValue
from toolchain.trace.record.origins import PreGradNode


@dataclass(frozen=True)
class Scope:
    """A higher-order operator lowers a subgraph by calling `run` on a changed copy of the scope around it."""

    interpret: Callable[[Scope, fx.GraphModule, Sequence[OpValue]], OpValue]
    log: ImportLog
    sizes: SizeEnv  # its builder receives the new nodes
    prefix: str = ""  # put before the names of a subgraph's nodes, which are unique only within it
    parent: PreGradNode | None = None  # the higher-order call that holds the subgraph
    autocast: bool = False

    def run(self, module: fx.GraphModule, operands: Sequence[OpValue]) -> OpValue:
        """Lowers the graph of `module` on `operands`, and returns its outputs."""
        return self.interpret(self, module, operands)
