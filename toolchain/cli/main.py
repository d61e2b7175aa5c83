"""The `tc` program. Commands are imported when used, so that those which need no PyTorch start fast."""

import atexit
import gc
import importlib
import os
import sys
import warnings
from typing import Any

import click

from toolchain.cli.arguments import verbose_option
from toolchain.cli.render.output import without_controls
from toolchain.errors import InternalError, OptionError, ToolchainError
from toolchain.tools.arguments import describe_os_error
from toolchain.version import VERSION

COMMANDS = (
    "build",
    "run",
    "generate",
    "provenance",
    "inspect",
    "verify",
    "diff",
    "check",
    "report",
    "repro",
    "weights",
    "trace",
    "ops",
    "cache",
    "doctor",
    "completion",
)


class _Program(click.Group):
    def __call__(self, *args: Any, **kwargs: Any) -> object:
        """Runs tc as a process of its own. Commands make many objects and little garbage, so it seldom collects."""
        gc.set_threshold(100_000)
        atexit.register(_skip_last_collection)
        return super().__call__(*args, **kwargs)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command = importlib.import_module(f"toolchain.cli.commands.{cmd_name}").command
        has_verbose = any(param.name == "verbose" for param in command.params)
        return command if has_verbose else verbose_option(command)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not ctx.resilient_parsing:
            import difflib

            for near in difflib.get_close_matches(args[0], COMMANDS, 1):
                ctx.fail(f"No such command {args[0]!r}. Did you mean {near!r}?")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> object:
        def show_warning(message: Warning | str, *args: object, **kwargs: object) -> None:
            _print_message("warning", "yellow", str(message), ctx)

        if os.environ.get("NO_COLOR"):
            ctx.color = False
        try:
            with warnings.catch_warnings():
                warnings.showwarning = show_warning
                return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise  # click ends the program in the usual way for each
        except Exception as error:
            if os.environ.get("TC_TRACEBACK") or ctx.params["verbose"] or ctx.meta.get("verbose"):
                import traceback

                traceback.print_exc()
            _print_message("error", "red", _explain(error), ctx)
            sys.exit(2 if isinstance(error, OptionError) else 1)


def _skip_last_collection() -> None:
    """Spares the interpreter a walk over every object as it exits."""
    if "torch" not in sys.modules:  # native modules that come with it would report their objects as leaked
        gc.freeze()


def _print_message(label: str, colour: str, text: str, ctx: click.Context) -> None:
    click.echo(f"{click.style(f'{label}:', fg=colour, bold=True)} {without_controls(text)}", err=True, color=ctx.color)


def _explain(error: Exception) -> str:
    if isinstance(error, ToolchainError) and not isinstance(error, InternalError):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and error.name in ("torch", "triton"):
        return f"this command needs {error.name}, which is not installed: pip install {error.name}"
    if isinstance(error, OSError):
        return describe_os_error(error)
    if isinstance(error, MemoryError):
        return "out of memory"
    return f"{type(error).__name__}: {error}\nThis is a bug in tc. Add --verbose to see where it happened."


@click.group(cls=_Program, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(VERSION, prog_name="tc")
@click.option("--verbose", "-v", is_flag=True, help="Show an error's traceback.")
def main(verbose: bool) -> None:
    """Compile PyTorch models ahead of time, run them, and trace every kernel to its source line.

    Where ARTIFACT is left out, tc takes $TC_ARTIFACT, else the only *.tc file in the current folder.
    """
