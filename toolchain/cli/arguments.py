"""Arguments and options that several commands share."""

import os
from collections.abc import Callable
from pathlib import Path

import click

from toolchain.errors import ArtifactError, OptionError
from toolchain.tools.quantities import parse_count, parse_percent, parse_size


class _Parsed(click.ParamType):
    """An option's type whose text is parsed as the Python API parses it."""

    def __init__(self, name: str, parse: Callable[[object], float]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return self._parse(value)
        except OptionError as error:
            self.fail(str(error), param, ctx)


SIZE, COUNT, PERCENT = _Parsed("size", parse_size), _Parsed("N", parse_count), _Parsed("percent", parse_percent)
FILE = click.Path(dir_okay=False, path_type=Path)
FLOAT_DTYPES = click.Choice(["float32", "bfloat16", "float16", "float64"])


def _remember_verbose(ctx: click.Context, param: click.Parameter, value: bool) -> None:
    ctx.meta["verbose"] = value


artifact_argument = click.argument("path", metavar="[ARTIFACT]", required=False, type=click.Path(path_type=Path))
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document and nothing else.")
measure_option = click.option("--measure", is_flag=True, help="Run both artifacts in turns, in place of --profiles.")
markdown_option = click.option("--markdown", "as_markdown", is_flag=True, help="Print Markdown, for a pull request.")
function_option = click.option(
    "--function", metavar="NAME", help="Which of an artifact's functions.  [default: the first]"
)
graph_option = click.option(
    "--graph", type=click.IntRange(1), metavar="N", help="Which graph of a log or package that has several."
)
threads_option = click.option(
    "--threads", type=click.IntRange(1, 1024), metavar="N", help="CPU threads.  [default: every processor]"
)
source_root_option = click.option(
    "--source-root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    envvar="TC_SOURCE_ROOT",
    help="Where the model's sources are.  [default: at or above this folder or the artifact's]",
)
verbose_option = click.option(
    "--verbose", "-v", is_flag=True, expose_value=False, callback=_remember_verbose, help="Show an error's traceback."
)


def check_one_format(as_json: bool, as_markdown: bool) -> None:
    if as_json and as_markdown:
        raise click.UsageError("--json and --markdown exclude each other")


def find_artifact(path: Path | None) -> Path:
    """Returns the given path, or else $TC_ARTIFACT, or else the only *.tc file in the current folder."""
    if path is not None:
        return path
    if named := os.environ.get("TC_ARTIFACT"):
        if not Path(named).exists():
            raise ArtifactError(f"TC_ARTIFACT names {named}, which does not exist")
        return Path(named)
    candidates = sorted(file for file in Path().glob("*.tc") if file.is_file())
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        raise click.UsageError("this folder has no *.tc file. Name an artifact, set TC_ARTIFACT, or run `tc build`.")
    listed = "".join(f"\n  {file}" for file in candidates)
    raise click.UsageError(f"this folder has several artifacts. Name one, or set TC_ARTIFACT:{listed}")
