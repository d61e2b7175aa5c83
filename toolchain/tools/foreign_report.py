"""The report of a build that is no tc artifact, such as one of Inductor's."""

import os
from collections.abc import Sequence
from pathlib import Path

from toolchain.errors import ToolchainError
from toolchain.tools.builds import open_build
from toolchain.tools.profile_argument import ProfileArgument, times_of
from toolchain.trace import units
from toolchain.trace.inductor.summary import ForeignInspection
from toolchain.trace.query.build_view import Build
from toolchain.trace.report.html import render_report
from toolchain.trace.report.page_data import Overview, PageData, page_data


def foreign_page(path: Path, graph: int | None, profile: ProfileArgument | None, roots: Sequence[Path]) -> str | None:
    """Returns None for a tc artifact."""
    with open_build(path, graph) as (build, inspection):
        if not isinstance(inspection, ForeignInspection):
            return None
        if profile is None:
            raise ToolchainError(
                f"{path} is no tc artifact: it states no FLOPs, and tc cannot run it. Give its times with --profile "
                "FILE, which may be a torch.profiler trace"
            )
        title = os.fsencode(path.absolute().name).decode(errors="replace")
        return render_report(title, _page_data(build, inspection, profile, roots))


def _page_data(
    build: Build, inspection: ForeignInspection, profile: ProfileArgument, roots: Sequence[Path]
) -> PageData:
    assert build.record is not None
    timed = times_of(profile, build.launches, build)
    figures = [("in launches", units.duration(sum(timed.times.values())))]
    if timed.trace and timed.trace.unmatched:
        figures.append(("in no launch", units.duration(timed.trace.unmatched_us)))
    figures += [("launches", str(len(build.launches))), ("kernels", str(len(inspection.kernels)))]
    about = [inspection.device, *(f"{name} {version}" for name, version in inspection.producer.items())]
    overview = Overview(
        timed=True,
        findings=[],
        about=" · ".join(filter(None, about)),
        figures=figures,
        ceilings=None,
        memory=None,
        buffers=[],
        kernels={kernel.name: build.kernel_source(kernel.name) or "" for kernel in inspection.kernels},
        wrapper="",
    )
    return page_data(overview, build.record, inspection.launches, timed.times, roots)
