"""Gives a model of transformers a plain call, with tensors in and named tensors out, and finishes its export."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.export import ExportedProgram

from toolchain.compiler.export.callables import drop_wrapper_from_names
from toolchain.compiler.frontend.signature import mark_optional
from toolchain.compiler.sources.huggingface.checkpoint import listed
from toolchain.compiler.sources.huggingface.sentence_embedding import SENTENCE, SentenceEmbedding
from toolchain.errors import BuildError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The default of ids for which no real value means "left out". An embedding of such an id counts as zeros.
ABSENT = -1


@dataclass(frozen=True)
class Inputs:
    names: Sequence[str]
    defaults: Mapping[str, int] = field(default_factory=dict)  # the value that means that an input is left out


class Pretrained(torch.nn.Module):
    """Calls a model with no cache, and returns its tensor outputs by name."""

    def __init__(
        self,
        model: PreTrainedModel,
        inputs: Inputs,
        embedding: SentenceEmbedding | None = None,
        missing: Collection[str] = (),
    ) -> None:
        """`missing` names the model's weights that the checkpoint lacks."""
        super().__init__()
        self.model, self.sentence_embedding = model, embedding
        self.inputs, self.missing = inputs, frozenset(missing)
        self.accepted = frozenset(inspect.signature(model.forward).parameters)

        def forward(*args: torch.Tensor, **kwargs: torch.Tensor) -> dict[str, torch.Tensor]:
            return self._outputs(dict(zip(inputs.names, args)) | kwargs)

        # Export takes the inputs' names from the signature.
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in inputs.names]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        self.forward = forward

    def _outputs(self, given: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        # A tokenizer may give an input that the model has no parameter for. The model would ignore it.
        arguments: dict[str, object] = {name: x for name, x in given.items() if name in self.accepted}
        if "use_cache" in self.accepted:
            arguments["use_cache"] = False
        encoded: list[Any] = []
        with ExitStack() as hooks:
            for name in arguments:
                if self.inputs.defaults.get(name) == ABSENT:
                    arguments[name] = hooks.enter_context(_absent_as_zeros(self.model, given[name]))
            if self.sentence_embedding is not None:
                base = self.model.base_model
                hooks.enter_context(base.register_forward_hook(lambda module, args, result: encoded.append(result)))
            outputs = _named_tensors(self.model(**arguments))
        if self.sentence_embedding is not None:
            layers = getattr(encoded[0], "hidden_states", None) or ()
            outputs[SENTENCE] = self.sentence_embedding(encoded[0][0], layers, given.get("attention_mask"))
        return outputs

    def finish_export(self, exported: ExportedProgram) -> None:
        """Checks the exported program, and records in it what export has no notion of."""
        self._refuse_missing_weights(exported)
        drop_wrapper_from_names(exported)
        mark_optional(exported, self.inputs.defaults, [] if self.sentence_embedding is None else [SENTENCE])

    def _refuse_missing_weights(self, exported: ExportedProgram) -> None:
        """A weight that only training reads, such as wav2vec2's mask embedding, may be missing."""
        weights = self.model.state_dict()
        missing = {weights[name].data_ptr(): name for name in self.missing if name in weights and weights[name].numel()}
        if not missing:
            return
        needed = _needed_nodes(exported.graph)
        tables = exported.state_dict | exported.constants
        read = [tables[s.target] for s in exported.graph_signature.input_specs if s.target and s.arg.name in needed]
        if used := {missing[x.data_ptr()] for x in read if isinstance(x, torch.Tensor) and x.data_ptr() in missing}:
            raise BuildError(
                f"the checkpoint lacks weights that {type(self.model).__name__} computes its outputs from, and they "
                f"would be random: {listed(used)}. Check that it is complete, and that config.json belongs to it"
            )


def _named_tensors(result: Any) -> dict[str, torch.Tensor]:
    if isinstance(result, torch.Tensor):
        return {"output": result}
    items = result.items() if isinstance(result, Mapping) else ((f"output_{k}", x) for k, x in enumerate(result))
    return {name: value for name, value in items if isinstance(value, torch.Tensor)}


@contextmanager
def _absent_as_zeros(model: torch.nn.Module, ids: torch.Tensor) -> Iterator[torch.Tensor]:
    """Gives valid ids to call the model with. In the block, their embeddings are zeros wherever `ids` is ABSENT."""
    valid = torch.where(ids == ABSENT, 0, ids)

    def zero_absent(module: torch.nn.Module, args: tuple[torch.Tensor, ...], result: torch.Tensor) -> torch.Tensor:
        if args and (args[0] is valid or args[0]._base is valid):
            return result.masked_fill((ids == ABSENT).reshape(*args[0].shape, 1), 0)
        return result

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding):
                hooks.enter_context(module.register_forward_hook(zero_absent))
        yield valid


def _needed_nodes(graph: torch.fx.Graph) -> set[str]:
    """Returns the names of the nodes that an output, or a write to a tensor, depends on."""
    needed: set[str] = set()
    for node in reversed(graph.nodes):
        writes = isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
        if node.op == "output" or writes or node.name in needed:
            needed.update(operand.name for operand in node.all_input_nodes)
    return needed
