"""The C interface's launch hooks, as Python functions."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from toolchain.runtime import abi


class Operand(NamedTuple):
    """A tensor as a kernel sees it. A size that the data has yet to decide is -1."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    address: int  # in the device's memory
    bytes: int


class LaunchEvent(NamedTuple):
    name: str
    handle: int
    key: str
    grid: tuple[int, ...]  # empty unless it is a CUDA kernel
    inputs: tuple[Operand, ...]  # those that it only reads
    outputs: tuple[Operand, ...]  # those that it writes
    stream: int
    integers: tuple[int, ...] = ()  # that a kernel takes after its tensors; an older artifact does not tell them


Hook = Callable[[LaunchEvent], object]


class Hooks(NamedTuple):
    begin: Hook | None
    end: Hook | None


@contextmanager
def installed(hooks: Sequence[Hooks], options: abi.RunOptions) -> Iterator[None]:
    """Makes runs in the block call the hooks, nested in order.

    An exception cannot cross C, so the first one that a hook raises is raised when the block ends.
    """
    caught: list[BaseException] = []
    current: list[LaunchEvent] = []

    def notify(listeners: Sequence[Hook | None]) -> None:
        for listener in filter(None, listeners):
            try:
                listener(current[0])
            except BaseException as error:
                if not caught:
                    caught.append(error)

    def begin(user: None, launch: "ctypes._Pointer[abi.Launch]") -> None:
        current[:] = [_event(launch.contents)]
        notify([pair.begin for pair in hooks])

    def end(user: None, launch: "ctypes._Pointer[abi.Launch]", context: None) -> None:
        notify([pair.end for pair in reversed(hooks)])

    callbacks = abi.LaunchBegin(begin), abi.LaunchEnd(end)  # kept alive here, whatever a hook does to `options`
    options.launch_begin, options.launch_end = callbacks
    try:
        yield
    finally:
        options.launch_begin, options.launch_end = abi.LaunchBegin(), abi.LaunchEnd()
    if caught:
        raise caught.pop()


def _event(launch: abi.Launch) -> LaunchEvent:
    has_integers = launch.size > abi.Launch.integer_count.offset
    return LaunchEvent(
        launch.name.decode(),
        launch.handle,
        launch.key.decode(),
        tuple(launch.grid) if launch.grid[0] else (),
        tuple(map(_operand, launch.inputs[: launch.input_count])),
        tuple(map(_operand, launch.outputs[: launch.output_count])),
        launch.stream or 0,
        tuple(launch.integers[: launch.integer_count]) if has_integers else (),
    )


def _operand(tensor: abi.Tensor) -> Operand:
    shape, strides = tuple(tensor.shape[: tensor.rank]), tuple(tensor.strides[: tensor.rank])
    return Operand(abi.DTYPE_NAMES[tensor.dtype], shape, strides, tensor.data or 0, tensor.bytes)
