"""What tc's own export tells the importer, beyond what an `ExportedProgram` can hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import sympy
from torch.export import ExportedProgram

from toolchain.compiler.pytorch.deferred_casts import DeferredCasts

# Export records `self.buffer = value` as a `copy_` at the end of the graph, in a node whose name starts with this.
ASSIGNMENT_NAME = "copy__default"
IS_BACKWARD = "tc_is_backward"  # in the `meta` of a node that autograd's backward pass made
GENERATOR_EVENTS = "tc_generator_events"  # in the `meta` of a node that may draw: those since the last such node
_META_KEY = "tc_export_notes"


@dataclass(frozen=True)
class GeneratorEvent:
    """The model has saved a random generator's state, restored a saved one, or seeded it."""

    kind: str  # "save", "restore" or "seed"
    device: str  # whose generator
    value: int  # the seed, or a number that is equal for a save and its restores


@dataclass(frozen=True)
class RefusedSize:
    """The graph does not compute what the model does when all of `symbols` equal `size`."""

    symbols: frozenset[sympy.Symbol]
    size: int
    place: str | None  # the file and line of the Python branch that is to blame, if it is known


@dataclass(frozen=True)
class ExportNotes:
    minima: Mapping[sympy.Symbol, int] = field(default_factory=dict)  # from `Dim.AUTO(min=...)` and `Dim.DYNAMIC`
    refused_sizes: tuple[RefusedSize, ...] = ()
    wrapper_prefix: str = ""  # that a wrapper of tc's own puts before the names of the module's tensors
    casts: DeferredCasts | None = None  # the weights that have yet to be converted
    needs_grad_mode: bool = False  # the model takes gradients, and leaves it to its caller to enable them

    def attach_to(self, exported: ExportedProgram) -> None:
        exported.graph_module.meta[_META_KEY] = self


def notes_of(exported: ExportedProgram) -> ExportNotes | None:
    """Returns None for a program that tc did not export."""
    return exported.graph_module.meta.get(_META_KEY)


def needs_grad_mode(exported: ExportedProgram) -> bool:
    return (notes := notes_of(exported)) is not None and notes.needs_grad_mode
