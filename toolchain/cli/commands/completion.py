"""`tc completion`: the script that teaches a shell tc's commands and options."""

import os
from pathlib import Path

import click
from click.shell_completion import get_completion_class

_SHELLS = ("bash", "zsh", "fish")


@click.command("completion")
@click.argument("shell", type=click.Choice(_SHELLS), required=False)
@click.pass_context
def command(ctx: click.Context, shell: str | None) -> None:
    """Print a completion script for a shell, by default $SHELL.

    \b
    bash   add to ~/.bashrc:  eval "$(tc completion bash)"
    zsh    add to ~/.zshrc:   eval "$(tc completion zsh)"
    fish   run once:          tc completion fish > ~/.config/fish/completions/tc.fish
    """
    shell = shell or Path(os.environ.get("SHELL", "")).name
    completion = get_completion_class(shell) if shell in _SHELLS else None
    if completion is None:
        raise click.UsageError(f"name a shell: {', '.join(_SHELLS)}")
    click.echo(completion(ctx.find_root().command, {}, "tc", "_TC_COMPLETE").source())
