"""Where the tokens of one call lie in the cache."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Step:
    """A cache has `batch` rows of `context` slots. A call fills `count` slots from `start`, in one row or in all.

    The prompts of a batch end in the same slot, so the shorter ones have `padding`: unused slots before them.
    """

    context: int
    start: Tensor  # int64, with no dimensions
    count: int
    batch: int = 1
    row: Tensor | None = None  # int64[1]; None for all rows
    padding: Tensor | None = None  # int64[rows]; None for none
    source_lengths: Tensor | None = None  # int64[rows]: how much of the encoder's cache is filled

    @property
    def rows(self) -> int:
        return self.batch if self.row is None else 1

    @property
    def slots(self) -> Tensor:
        """int64[count]: where the tokens go."""
        return self.start + self._counting(self.count)

    @property
    def positions(self) -> Tensor:
        """int64[rows, count]: each token's place in its own text, for position embeddings."""
        return self.slots - self._first_slots

    @property
    def unpadded(self) -> Tensor:
        """bool[rows, context]: the slots that are not padding."""
        return self._counting(self.context) >= self._first_slots

    def mask(self, window: int | None = None) -> Tensor:
        """bool[rows, 1, count, context]: the slots that each token sees. It sees the last `window`, or all so far."""
        age = self.slots[:, None] - self._counting(self.context)
        seen = age >= 0 if window is None else (age >= 0) & (age < window)
        return seen & self.unpadded[:, None, None]

    def own_rows(self, x: Tensor) -> Tensor:
        """Returns the call's rows of a tensor that has the whole batch."""
        return x if self.row is None else x.index_select(0, self.row)

    def write_rows(self, x: Tensor, new: Tensor) -> None:
        if self.row is None:
            x.copy_(new)
        else:
            x.index_copy_(0, self.row, new.to(x.dtype))

    def write_slots(self, x: Tensor, new: Tensor, dim: int) -> None:
        """Puts the call's tokens into a tensor that has the whole batch, and all slots along `dim`."""
        if self.row is None:
            x.index_copy_(dim, self.slots, new.to(x.dtype))
        else:
            x.movedim(dim, 1).index_put_((self.row[:, None], self.slots[None]), new.movedim(dim, 1).to(x.dtype))

    @property
    def _first_slots(self) -> Tensor:
        return self.start.new_zeros(self.rows, 1) if self.padding is None else self.padding[:, None]

    def _counting(self, count: int) -> Tensor:
        return torch.arange(count, device=self.start.device)
