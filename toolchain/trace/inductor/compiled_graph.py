"""What Inductor wrote about one compiled graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

LARGEST_TEXT = 256 << 20  # of one record of a log, or of a package's files of one kind

NameLists = dict[str, list[str]]  # the shape of all of Inductor's maps


@dataclass(frozen=True)
class CompiledGraph:
    """The maps and texts of one graph. A package has no printed graphs, and maps kernels straight to pre-grad nodes."""

    label: str  # tells the graphs of one file apart
    kernel_to_post: Mapping[str, Sequence[str]]  # by key
    stack_traces: Mapping[str, Sequence[str]]  # by key
    post_to_pre: Mapping[str, Sequence[str]] = field(default_factory=dict)
    kernel_to_pre: Mapping[str, Sequence[str]] = field(default_factory=dict)
    pre_grad_text: str = ""
    post_grad_text: str = ""
    code: str = ""  # the wrapper and the kernels
    device: str | None = None
    arch: str | None = None
    torch_version: str | None = None
    compile_id: str | None = None  # of a graph that `torch.compile` made
    maps_damaged: bool = False  # the log held the maps, but they could not be used
