"""Stands in for the cache of a model of transformers, whatever its layers are.

The model fills a cache of its own in eager. Each step then gets a copy of that object, in which keys and values go to a
`KeyValueCache`, and every other tensor comes from a `RecurrentState`.
"""

import copy
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from torch import Tensor, nn

from toolchain.errors import UnsupportedError
from toolchain.generation.caches import KeyValueCache, RecurrentState
from toolchain.generation.step import Step

Path = tuple[object, ...]  # the attributes, keys and indices that lead to a part of a cache


class _FixedLayer:
    """Overrides a layer's methods, so that it always has all its slots and its length is a tensor."""

    is_compileable = True
    store: KeyValueCache
    step: Step

    def update(self, keys: Tensor, values: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        self.keys, self.values = self.store.update(keys, values, self.step)
        return self.keys, self.values

    def get_mask_sizes(self, *query: object) -> tuple[int, int]:
        return self.step.context, 0

    def get_seq_length(self) -> Tensor:
        return self.step.start

    def get_max_length(self) -> int:
        return self.step.context

    get_max_cache_shape = get_max_length


@cache
def _fixed_class(own: type) -> type:
    return type(own.__name__, (_FixedLayer, own), {})


def _has_keys(part: object) -> bool:
    keys = getattr(part, "keys", None)
    return isinstance(keys, Tensor) and keys.dim() > 2


def _children(part: Any) -> dict[Any, Any]:
    if isinstance(part, dict | list):
        return dict(part) if isinstance(part, dict) else dict(enumerate(part))
    if "Cache" not in "".join(base.__name__ for base in type(part).__mro__):
        return {}
    return {name: x for name, x in vars(part).items() if not (_has_keys(part) and name in ("keys", "values"))}


def _parts(part: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    yield path, part
    for key, child in _children(part).items():
        yield from _parts(child, (*path, key))


def _copied(part: Any, change: Callable[[Path, Any], object], path: Path = ()) -> Any:
    if children := _children(part):
        part = copy.copy(part)
        for key, child in children.items():
            (part if isinstance(part, dict | list) else vars(part))[key] = _copied(child, change, (*path, key))
    return change(path, part)


def _name(path: Path) -> str:
    return "_".join(str(key) for key in path if key != "layers")


def _is_state(part: object) -> bool:
    return isinstance(part, Tensor) and part.dim() > 0 and part.numel() > 0


class TransformersCache(nn.ModuleDict):
    """`short` and `long` are the model's own caches after `length` tokens of one text, and after more."""

    def __init__(self, short: object, long: object, length: int) -> None:
        super().__init__()
        self.template, self.counters = short, set()
        later = dict(_parts(long))
        for path, part in _parts(short):
            if _has_keys(part):
                self[_name(path)] = KeyValueCache()
            elif _is_state(part):
                if part.shape != getattr(later.get(path), "shape", None) or part.shape[0] != 1:
                    raise UnsupportedError(
                        f"its cache holds {'.'.join(map(str, path))}, which is neither keys and values "
                        "nor a tensor of a fixed size for each sequence"
                    )
                self[_name(path)] = RecurrentState(part.shape[1:], part.dtype).to(part.device)
            elif isinstance(part, Tensor) and part.dim() == 0 and int(part) == length != int(later[path]):
                self.counters.add(path)

    def for_step(self, step: Step, read_only: bool = False) -> Any:
        """Returns the cache to call the model with. Cross-attention does not update its own, and so is `read_only`."""

        def change(path: Path, part: Any) -> object:
            if _has_keys(part):
                own: type = type(part)
                attributes, part = vars(part), object.__new__(_fixed_class(own))
                vars(part).update(attributes, store=self[_name(path)], step=step)
                part.keys, part.values = part.store.read(step) if read_only else (None, None)
            elif _is_state(part):
                return self[_name(path)].read(step)  # type: ignore[operator]
            return step.start.clone() if path in self.counters else part

        return _copied(self.template, change)

    def keep(self, used: object, step: Step) -> None:
        """Takes the recurrent state from a cache that the model has been called with."""
        for path, part in _parts(used):
            if _name(path) in self and isinstance(state := self[_name(path)], RecurrentState):
                state.write(part, step)
