"""Writes the IR after each stage, when a build asks for it."""

from collections.abc import Callable
from pathlib import Path


class Dump:
    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._count = 0

    @property
    def is_on(self) -> bool:
        return self._folder is not None

    def write(self, stage: str, text: Callable[[], str]) -> None:
        """`text` is called only if the dump is on."""
        if self._folder is not None:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / f"{self._count:02}_{stage}.txt").write_text(text(), encoding="utf-8")
            self._count += 1
