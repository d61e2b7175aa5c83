"""Programmatic dependent launch: a kernel starts before the one ahead has ended, and prefetches weights."""

import itertools
from enum import IntEnum

from toolchain.compiler.codegen.triton.scheduling.codes import coded_operands
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule
from toolchain.compiler.ir import plan as p
from toolchain.compiler.ir.data import byte_count
from toolchain.compiler.ir.loops import Kernel, Kind
from toolchain.compiler.ir.plan import Launch, Plan

_MOST_AHEAD_BYTES = 8 << 20
_FARTHEST = 5  # launches; with more between two products, the cache may not keep what was fetched


class Start(IntEnum):
    """`tc::Start` in cuda/launch_rules.h, which explains them."""

    AFTER = 0
    EARLY = 1
    EARLY_BESIDE = 2
    EARLY_SPREAD = 3


def first_weight(kernel: Kernel) -> int | None:
    """Returns a product's first weight parameter, or None. The next product's weights are addressed from it."""
    weights = (k for k, param in enumerate(kernel.params) if param.constant)
    return next(weights, None) if kernel.kind is Kind.CONTRACTION else None


def fetches_ahead(kernel: Kernel, schedule: Schedule) -> bool:
    """Whether the kernel takes `ahead` and `ahead_bytes`, and brings that memory into the L2 cache."""
    return schedule.overlap and first_weight(kernel) is not None


def weights_ahead(plan: Plan) -> dict[int, tuple[int, int]]:
    """Returns what each product prefetches, by handle: an offset from its first weight and a length, in bytes."""
    launches = [step for step in p.walk(plan.steps) if isinstance(step, Launch)]
    products = [(launch, launch.buffers[k]) for launch in launches if (k := first_weight(launch.kernel)) is not None]
    found = {launch.handle: (0, 0) for launch, _ in products}
    for (launch, own), (following, _) in itertools.pairwise(products):
        sizes = {b: byte_count(b.data) for b in following.buffers if b.space is own.space and b.data is not None}
        largest = max(sizes, key=lambda buffer: sizes[buffer])
        distance = plan.offsets[largest] - plan.offsets[own]
        # A streamed product fills its ring early by itself, and prefetching for it was measured to cost time.
        is_wanted = following.handle - launch.handle <= _FARTHEST and not coded_operands(following.kernel)
        if is_wanted and isinstance(distance, int):
            found[launch.handle] = (distance, min(sizes[largest], _MOST_AHEAD_BYTES) // 16 * 16)
    return found
