"""Shows a build's stages on standard error: a live bar in a terminal, and one line per stage in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar

from toolchain.compiler.options import Progress


@contextmanager
def show_progress(quiet: bool) -> Iterator[Progress]:
    console = Console(stderr=True, highlight=False, markup=False, quiet=quiet)
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        TextColumn("{task.fields[count]}"),
        TimeElapsedColumn(),
    )
    current, started = "", time.perf_counter()

    def finish_stage() -> None:
        nonlocal started
        now = time.perf_counter()
        if current and console.is_terminal:
            console.print(f"{now - started:6.1f} s  {current}", style="dim")
        started = now

    live = console.is_terminal and not quiet
    with Bar(*columns, console=console, transient=True, refresh_per_second=5, disable=not live) as bar:
        task = bar.add_task("", total=None, count="")

        def report(stage: str, done: int, total: int) -> None:
            nonlocal current, task
            if stage != current:
                finish_stage()
                current = stage
                bar.remove_task(task)
                task = bar.add_task(stage, total=None, count="")
                if not live:
                    console.print(f"{stage} ({total})..." if total else f"{stage}...")
            if total:
                bar.update(task, completed=done, total=total, count=f"{done}/{total}")

        yield report
        finish_stage()
