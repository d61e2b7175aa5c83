"""The functions of an artifact that generates, and the state that they share."""

import torch
from torch import Tensor, nn

from toolchain.generation import sampling
from toolchain.generation.caches import KeyValueCache, RecurrentState, blank
from toolchain.generation.language_model import LanguageModel
from toolchain.generation.step import Step

FINISHED = -1  # in place of a token, once a row has stopped


class Progress(nn.Module):
    """How far the generation has come."""

    tokens: Tensor  # by row and slot. The slot after the last filled one has the token that was chosen last.
    end: Tensor  # the slot after the last filled one
    prompt_end: Tensor
    padding: Tensor
    source_lengths: Tensor
    finished: Tensor
    logits: Tensor  # of the next token

    def __init__(self, batch: int, context: int, vocabulary: int, device: torch.device) -> None:
        super().__init__()
        buffers = {
            "tokens": ((batch, context + 1), torch.int32),
            "end": ((), torch.int64),
            "prompt_end": ((), torch.int64),
            "padding": ((batch,), torch.int64),
            "source_lengths": ((batch,), torch.int64),
            "finished": ((batch,), torch.bool),
            "logits": ((batch, vocabulary), torch.float32),
        }
        for name, (shape, dtype) in buffers.items():
            self.register_buffer(name, torch.zeros(shape, dtype=dtype, device=device), persistent=False)


class Functions:
    """docs/generation.md describes each. Construction runs the model once in eager, which sizes its caches."""

    def __init__(self, model: LanguageModel, context: int, batch: int) -> None:
        self.model, self.context, self.batch = model, context, batch
        self.device = next((x.device for x in model.module.parameters()), torch.device("cpu"))
        self.progress = Progress(batch, context, 0, self.device)
        zero = torch.zeros((), dtype=torch.int64, device=self.device)
        with torch.no_grad():
            if model.encoder:
                self.encode(self.example_source())
            logits = self._logits(zero.new_zeros(batch, 1), self._step(zero, 1))
        self.progress = Progress(batch, context, logits.shape[-1], self.device)
        for x in _caches(model.module):
            x.data = blank(x.shape, x)

    @property
    def source_room(self) -> int:
        encoder = self.model.encoder
        return encoder.longest if encoder and encoder.longest else self.context

    def example_source(self) -> Tensor:
        if self.model.encoder and (speech := self.model.encoder.speech):
            return torch.zeros(1, speech.samples, device=self.device)
        return torch.zeros(1, min(self.source_room, 128), dtype=torch.int64, device=self.device)

    def encode(self, source: Tensor, row: Tensor | None = None) -> None:
        lengths = self.progress.source_lengths
        row = None if self.batch == 1 else lengths.new_zeros(1) if row is None else row.view(1)
        step = Step(self.source_room, lengths.new_zeros(()), source.shape[1], self.batch, row)
        self.model.module.encode(source, step)  # type: ignore[operator]
        step.write_rows(lengths, lengths.new_full((1,), source.shape[1]))

    def prefill(
        self, input_ids: Tensor, start: Tensor, row: Tensor | None = None, padding: Tensor | None = None
    ) -> Tensor:
        progress = self.progress
        if row is None or padding is None:
            progress.finished.fill_(False)
        else:  # row 0 begins a generation, in which only the rows that get a prompt take part
            is_own = torch.arange(self.batch, device=row.device) == row
            progress.finished.copy_((progress.finished | (row == 0)) & ~is_own)
            progress.padding.copy_(padding.where(is_own, progress.padding * (row != 0)))
            row = row.view(1)
        step = self._step(start, input_ids.shape[1], row)
        step.write_slots(progress.tokens, input_ids, 1)
        progress.prompt_end.copy_(start + step.count)
        return self._advance(input_ids, step)

    def decode(self) -> Tensor:
        progress = self.progress
        input_ids = progress.tokens.index_select(1, progress.end[None]).clamp(min=0).long()
        return self._advance(input_ids, self._step(progress.end.clone(), 1))

    def greedy(self, ignore_stop: Tensor) -> Tensor:
        return self._append(self._allowed_logits().argmax(-1), ignore_stop)

    def sample(self, temperature: Tensor, top_k: Tensor, top_p: Tensor, ignore_stop: Tensor) -> Tensor:
        return self._append(sampling.sampled(self._allowed_logits(), temperature, top_k, top_p), ignore_stop)

    def _step(self, start: Tensor, count: int, row: Tensor | None = None) -> Step:
        def own(x: Tensor) -> Tensor:
            return x if row is None else x.index_select(0, row)

        padding = own(self.progress.padding) if self.batch > 1 and not self.model.encoder else None
        lengths = own(self.progress.source_lengths) if self.model.encoder else None
        return Step(self.context, start, count, self.batch, row, padding, lengths)

    def _logits(self, input_ids: Tensor, step: Step) -> Tensor:
        logits = self.model.module(input_ids, step)
        if not isinstance(logits, Tensor) or logits.dim() not in (2, 3) or logits.shape[0] != step.rows:
            raise TypeError("forward(input_ids, step) must return logits of shape [rows, vocabulary]")
        return (logits if logits.dim() == 2 else logits[:, -1]).float()

    def _advance(self, input_ids: Tensor, step: Step) -> Tensor:
        logits = self._logits(input_ids, step)
        step.write_rows(self.progress.logits, logits)
        self.progress.end.copy_(step.start + step.count)
        return logits

    def _allowed_logits(self) -> Tensor:
        progress = self.progress
        slots = torch.arange(self.context + 1, device=self.device)
        history = progress.tokens.long().where((slots >= progress.padding[:, None]) & (slots < progress.end), -1)
        new = progress.end - progress.prompt_end
        return sampling.limited(progress.logits, history, progress.end, new, self.model.rules, self.model.stop_tokens)

    def _append(self, chosen: Tensor, ignore_stop: Tensor) -> Tensor:
        progress = self.progress
        tokens = chosen.masked_fill(progress.finished, FINISHED)
        progress.tokens.index_copy_(1, progress.end[None], tokens[:, None].int())
        for stop in self.model.stop_tokens:
            progress.finished |= (tokens == stop) & (ignore_stop == 0)
        return tokens


def _caches(module: nn.Module) -> list[Tensor]:
    return [x for one in module.modules() if isinstance(one, KeyValueCache | RecurrentState) for x in one.buffers()]
