"""`tc provenance`: from a launch to its source lines, and from a line, module or node to its launches."""

from pathlib import Path

import click

from toolchain.cli.arguments import (
    FILE,
    artifact_argument,
    find_artifact,
    graph_option,
    json_option,
    source_root_option,
)
from toolchain.cli.render.output import print_json
from toolchain.cli.render.provenance import print_provenance
from toolchain.tools.provenance import explain

_BUILD_SUFFIXES = (".tc", ".pt2", ".log", ".trace")


@click.command("provenance")
@click.argument("query")
@artifact_argument
@click.option("--source", is_flag=True, help="Show the source lines of the matches, with launches in the margin.")
@click.option("--profile", type=FILE, help="Add times, from `tc run --save` or a torch.profiler trace.")
@click.option("--all", "everything", is_flag=True, help="Show every match in full, and whole source files.")
@click.option("--code/--no-code", default=None, help="Show the generated code.  [default: if one kernel matches]")
@source_root_option
@graph_option
@json_option
def command(
    query: str,
    path: Path | None,
    source: bool,
    profile: Path | None,
    everything: bool,
    code: bool | None,
    source_root: Path | None,
    graph: int | None,
    as_json: bool,
) -> None:
    """Trace a launch to its source lines, or a line to its launches.

    \b
    QUERY is one of:
      cpp_fused_addmm_gelu_2:5   a launch's key, or its handle alone: 5
      cpp_fused_addmm_gelu_2     a kernel, with all of its launches
      linear_3                   a pre-grad or post-grad node
      encoder.layer.0            a module and all below it
      model.py:42                a source line, at any depth of the stack; or a range: model.py:40-50
      model.py                   a file, shown with launches in the margin

    * and ? are wildcards in names. A name with several meanings gives them all: put kernel:, pre:, post: or module:
    before it to pick one. ARTIFACT may also be a trace folder, an AOTInductor .pt2 or a TORCH_TRACE log.
    """
    query_is_build = query.endswith(_BUILD_SUFFIXES) and Path(query).exists()
    if query_is_build and path is None and source:  # `tc provenance --source model.tc` lists all of the model
        query, path = "kernel:*", Path(query)
    elif query_is_build and not (path and path.suffix in _BUILD_SUFFIXES):
        raise click.UsageError(f"the query comes first: tc provenance {path or 'QUERY'} {query}")
    explanation = explain(
        find_artifact(path),
        query,
        source=source,
        profile=profile,
        whole_files=everything,
        code=code is not False,
        source_root=source_root,
        graph=graph,
    )
    if as_json:
        print_json(explanation.result)
    else:
        print_provenance(explanation, everything, always_code=code is True)
