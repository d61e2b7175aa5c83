"""Turns the module paths that export records into paths that `get_submodule` accepts.

Once any module has two names, export records the expression by which each module was reached, such as
`blocks.slice(1, None, None).0`. What that means depends on the container, whose type is not recorded: a slice of a
`ModuleList` numbers its items again from 0, while a slice of a `Sequential` keeps their names.
"""

import ast
import re
from collections import defaultdict

from torch import fx
from torch.export import ExportedProgram

# One or more slices, and then the key of an item, if one is taken.
_SLICED = re.compile(r"(?P<slices>(?:\.slice\([^)]*\))+)(?:\.(?P<key>[^.]+))?")
# The names that Dynamo gives to the root module.
_ROOT = re.compile(r"^(L\['self'\]\.?)?(_export_root(\.|$))?")


def recorded_module(node: fx.Node) -> tuple[str, str]:
    """Returns the path and the class name of the innermost module that export recorded for a node."""
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    path, kind = modules[-1] if modules else ("", "")
    class_name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}"
    return _ROOT.sub("", path), class_name


def has_slice(path: str) -> bool:
    return _SLICED.search(path) is not None


class ModulePaths:
    """Resolves the slices in the module paths of one program."""

    def __init__(self, exported: ExportedProgram) -> None:
        self._children: dict[str, list[str]] = defaultdict(list)
        for entry in exported.module_call_graph:
            parent, _, name = entry.fqn.rpartition(".")
            if name:
                self._children[parent].append(name)
        self._keys_taken: dict[str, set[str]] = defaultdict(set)  # by the recorded path of the slice
        for path in {recorded_module(node)[0] for node in exported.graph.nodes}:
            for match in _SLICED.finditer(path):
                if match["key"]:
                    self._keys_taken[path[: match.end("slices")]].add(match["key"])

    def resolve(self, path: str) -> str:
        """Where an item of a slice cannot be identified, the container stands for it, which is true but less exact."""
        resolved, position = "", 0
        for match in _SLICED.finditer(path):
            container = resolved + path[position : match.start()]
            keys = self._keys_taken[path[: match.end("slices")]]
            names = self._possible_names(container, match["slices"], match["key"], keys)
            if len(names) != 1:
                return container
            resolved, position = f"{container}.{names.pop()}", match.end()
        return resolved + path[position:]

    def _possible_names(self, container: str, slices: str, key: str | None, keys_taken: set[str]) -> set[str]:
        """Returns the item's name under each type of container that would have all the keys that the model used."""
        kept = self._children[container]
        for bounds in re.findall(r"\([^)]*\)", slices):
            try:
                kept = kept[slice(*ast.literal_eval(bounds))]
            except ValueError:  # a bound is not a plain number
                return set()
        as_module_list = {str(position): name for position, name in enumerate(kept)}
        as_sequential = {name: name for name in kept}
        return {names[key] for names in (as_module_list, as_sequential) if key in names and keys_taken <= names.keys()}
