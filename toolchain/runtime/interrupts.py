"""Lets Ctrl-C stop a run.

Python handles a signal only while it runs Python code. So a run that loops calls back now and then, the signal's
handler raises inside that callback, and the callback asks the run to stop.
"""

import signal
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from types import FrameType

from toolchain.runtime import abi


class Interrupts:
    """The `should_stop` callback of one instance. An exception cannot cross C, so it waits here for the run to end."""

    def __init__(self) -> None:
        self._pending: list[BaseException] = []
        answers = _answers(self._pending)
        next(answers)
        self.should_stop = abi.ShouldStop(answers.send)

    def take(self) -> BaseException | None:
        """Returns and forgets the exception that stopped the last run, if one did."""
        first = self._pending[0] if self._pending else None
        self._pending.clear()
        return first

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Guards a run that calls hooks or fallbacks, on whose entry ctypes would discard a KeyboardInterrupt.

        The first Ctrl-C in the block stops the run instead. A second one raises at once, in case a hook is stuck.
        """
        handler = signal.getsignal(signal.SIGINT)
        if not callable(handler) or threading.current_thread() is not threading.main_thread():
            yield
            return

        def defer(number: int, frame: FrameType | None) -> None:
            try:
                handler(number, frame)
            except BaseException as exception:
                if self._pending:
                    raise
                self._pending.append(exception)

        signal.signal(signal.SIGINT, defer)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, handler)
            if (interrupt := self.take()) is not None:
                raise interrupt


def _answers(pending: list[BaseException]) -> Generator[int, None, None]:
    """Yields whether the run should stop.

    A function would run signal handlers on entry, ahead of any `try`, and their exception would be lost. A generator
    resumes inside its `try`.
    """
    while True:
        try:
            yield len(pending)  # some Python releases count the jump to the very start of a `try` as outside it
            while True:
                yield len(pending)
        except GeneratorExit:
            return
        except BaseException as exception:
            pending.append(exception)
