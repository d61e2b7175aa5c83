"""`toolchain.inspect`: what a build takes, returns and launches."""

from toolchain.tools.arguments import PathArgument, as_path, reporting_os_errors
from toolchain.tools.builds import Inspection, open_build
from toolchain.trace.inductor.summary import ForeignInspection


@reporting_os_errors()
def inspect(path: PathArgument, *, graph: int | None = None) -> Inspection | ForeignInspection:
    """Returns a build's signature, memory and launches. None of its code is loaded.

    path: an artifact, a trace folder, an AOTInductor `.pt2` or a TORCH_TRACE log.
    graph: which graph of a log or a package that has several, from 1.
    """
    with open_build(as_path("path", path), graph) as (_, inspection):
        return inspection
