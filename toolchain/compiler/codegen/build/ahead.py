"""Compiles what depends on no plan, on the processors that the build's own thread leaves idle."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from toolchain.compiler.codegen.build.native import Job, compile_object, compile_objects
from toolchain.compiler.codegen.build.processors import available_processors
from toolchain.compiler.options import Progress


class Ahead(ThreadPoolExecutor):
    """Results go into the build cache. A failure is reported by whatever needs the result later."""

    def __init__(self) -> None:
        super().__init__(max(available_processors() - 1, 1))
        self._jobs: dict[Job, Future[Path]] = {}

    def __exit__(self, *error: object) -> None:
        self.shutdown(cancel_futures=True)

    def start(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if job not in self._jobs:
                self._jobs[job] = self.submit(compile_object, *job)

    def objects(self, jobs: Sequence[Job], progress: Progress, stage: str) -> dict[Job, Path]:
        """Returns each job's object. Those that have not begun here are compiled now, on every processor."""
        begun = {job: self._jobs[job] for job in jobs if job in self._jobs and not self._jobs[job].cancel()}
        rest = [job for job in jobs if job not in begun]
        found = dict(zip(rest, compile_objects(rest, progress, stage)))
        return found | {job: future.result() for job, future in begun.items()}
