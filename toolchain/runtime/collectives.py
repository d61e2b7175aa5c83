"""Collectives, which run on the caller's `torch.distributed` group.

They reach the fallback callback with no wait for the device, so the callback must order its work on the stream. The
call is JSON with these keys, and has one input and one output, which are the same memory if they have one shape by
definition:

    collective     all_reduce, broadcast, all_gather_into_tensor, reduce_scatter_tensor or all_to_all_single
    group          the group's name; "0" is the default group
    world_size     that it was built for, or null if that is unknown
    reduction      one of `REDUCTIONS`
    source         the rank in the group that broadcasts
    sizes          for all_to_all_single, the rows received from each rank, and then the rows sent to each
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from toolchain.errors import RunError

if TYPE_CHECKING:
    import torch

REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")


def find_group(name: str) -> torch.distributed.ProcessGroup | None:
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_initialized()):
        return None
    try:
        return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]
    except RuntimeError:
        return None


def _group_of(call: Mapping[str, Any]) -> torch.distributed.ProcessGroup:
    name, wanted = call["collective"], call["world_size"]
    group = find_group(call["group"])
    if group is None:
        raise RunError(
            f"{name} needs the process group {call['group']!r}, which this process does not have. Call "
            "torch.distributed.init_process_group, and make any further groups in the order that the build did"
        )
    if wanted not in (None, group.size()):
        raise RunError(
            f"{name} was built for a world size of {wanted}, but the process group has {group.size()}. "
            f"Start {wanted} ranks, or build the model again on each of these"
        )
    return group


def run_collective(call: Mapping[str, Any], given: torch.Tensor, result: torch.Tensor) -> None:
    """On CUDA this only queues work, which the current stream then waits for."""
    import torch.distributed as dist

    group, name = _group_of(call), call["collective"]
    reduction = getattr(dist.ReduceOp, call.get("reduction", "sum").upper())
    try:
        if name == "all_reduce":
            dist.all_reduce(result, reduction, group)
        elif name == "broadcast":
            dist.broadcast(result, dist.get_global_rank(group, call["source"]), group)
        elif name == "all_gather_into_tensor":
            getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(result, given, group)
        elif name == "reduce_scatter_tensor":
            getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(result, given, reduction, group)
        else:
            dist.all_to_all_single(result, given, call["sizes"][: group.size()], call["sizes"][group.size() :], group)
    except RuntimeError as error:
        raise RunError(f"{name} failed on rank {group.rank()} of {group.size()}: {error}") from error
