"""The `tc` program. Commands are imported when used, so that those which need no PyTorch start fast."""

import importlib
import os
import sys
import traceback
from typing import Any

import click

from toolchain.errors import InternalError, ToolchainError

COMMANDS = ("build", "run", "provenance", "inspect", "verify", "diff", "check", "report", "trace", "ops")


class _Program(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"toolchain.cli.{cmd_name}").command if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise  # click ends the program in the usual way for each
        except Exception as error:
            if os.environ.get("TC_TRACEBACK") or ctx.meta.get("verbose"):
                traceback.print_exc()
            click.echo(f"{click.style('error:', fg='red', bold=True)} {_explain(error)}", err=True)
            sys.exit(1)


def _explain(error: Exception) -> str:
    if isinstance(error, ToolchainError) and not isinstance(error, InternalError):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and error.name in ("torch", "triton"):
        return f"this command needs {error.name}, which is not installed: pip install {error.name}"
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename and error.strerror else str(error)
    if isinstance(error, MemoryError):
        return "out of memory"
    return f"{type(error).__name__}: {error}\nThis is a bug in tc. Set TC_TRACEBACK=1 to see where it happened."


@click.group(cls=_Program, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="toolchain", prog_name="tc")
def main() -> None:
    """Compile PyTorch models ahead of time, run them, and trace every kernel to its source line.

    Where ARTIFACT is left out, tc takes $TC_ARTIFACT, else the only *.tc file in the current folder.
    """
