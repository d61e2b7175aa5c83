"""`tc generate`: streams text from an artifact that was built with `--task generate`."""

import re
import sys
import warnings
from pathlib import Path
from typing import Any

import click

from toolchain.artifact import members
from toolchain.artifact.reader import Artifact
from toolchain.cli.arguments import FILE, artifact_argument, find_artifact, json_option, threads_option
from toolchain.cli.render.generate import print_generation_profile
from toolchain.cli.render.output import print_json, without_controls
from toolchain.errors import InputError
from toolchain.tools.generate import DEFAULT_TOKENS, generate
from toolchain.trace.record.json_io import decode_text

_ID_LIST = re.compile(r"\s*\[?\s*\d{1,18}(?:[\s,]+\d{1,18})*[\s,]*\]?\s*", re.ASCII)


@click.command("generate")
@click.argument("prompt", required=False)
@artifact_argument
@click.option("--audio", type=FILE, help="A WAV file to transcribe. PROMPT may then be left out.")
@click.option("--chat", is_flag=True, help="Make PROMPT a user's message, in the model's chat template.")
@click.option(
    "--ids", is_flag=True, help="PROMPT is token ids, such as 1,15,7. This is implied if there is no tokenizer."
)
@click.option(
    "--max-tokens",
    "max_new_tokens",
    type=click.IntRange(0),
    default=DEFAULT_TOKENS,
    metavar="N",
    help=f"The most new tokens.  [default: {DEFAULT_TOKENS}]",
)
@click.option(
    "--temperature",
    type=click.FloatRange(0),
    default=0.0,
    metavar="T",
    help="0 takes the likeliest token.  [default: 0]",
)
@click.option("--top-k", type=click.IntRange(0), metavar="K", help="Draw from the K likeliest tokens.")
@click.option(
    "--top-p", type=click.FloatRange(0, 1, min_open=True), metavar="P", help="Draw from the fewest tokens that hold P."
)
@click.option("--seed", type=click.IntRange(0, 2**64 - 1), metavar="N", help="For the draws.  [default: a new one]")
@click.option("--ignore-eos", is_flag=True, help="Go on past the stop tokens.")
@threads_option
@click.option("--profile", is_flag=True, help="Show the speeds, and each function's launches and lines.")
@click.option(
    "--top", type=click.IntRange(1), default=8, metavar="N", help="Rows in a table of the profile.  [default: 8]"
)
@json_option
def command(prompt: str | None, path: Path | None, ids: bool, top: int, as_json: bool, **options: Any) -> None:
    """Generate text from a language model.

    The artifact must have been built with --task generate. A PROMPT of - is read from the standard input.
    """
    if options["audio"] and path is None and prompt and prompt.endswith(".tc"):
        path, prompt = Path(prompt), None
    if prompt is None and not options["audio"]:
        raise click.UsageError("give a PROMPT, or --audio for a model of speech")
    if not options["temperature"] and (options["top_k"] or options["top_p"]):
        warnings.warn("--top-k and --top-p do nothing at a --temperature of 0", stacklevel=1)
    path = find_artifact(path)
    prompt = _read_standard_input() if prompt == "-" else prompt
    given = (
        _token_ids(prompt) if prompt and (ids or (_ID_LIST.fullmatch(prompt) and _lacks_tokenizer(path))) else prompt
    )

    def show(row: int, piece: str) -> None:
        click.echo(without_controls(piece) if sys.stdout.isatty() else piece, nl=False, color=True)

    result = generate(path, given, on_text=None if as_json else show, **options)
    if as_json:
        print_json(result)
        return
    click.echo(" ".join(map(str, result.tokens[0])) if result.text is None else "")
    if result.ended_by == ["context"]:
        warnings.warn("the text ends here because the context is full: build with a larger --context", stacklevel=1)
    if result.functions is not None:
        print_generation_profile(result, top)


def _read_standard_input() -> str:
    try:
        return decode_text(sys.stdin.buffer.read())
    except UnicodeDecodeError as error:
        raise InputError(f"the prompt is not UTF-8 text, at byte {error.start}") from None


def _lacks_tokenizer(path: Path) -> bool:
    with Artifact(path) as artifact:
        return members.TOKENIZER not in artifact.members


def _token_ids(prompt: str) -> list[int]:
    if not _ID_LIST.fullmatch(prompt):
        raise click.UsageError(f"--ids takes numbers with commas or spaces between them, not {prompt!r:.60}")
    return [int(number) for number in re.findall(r"\d+", prompt)]
