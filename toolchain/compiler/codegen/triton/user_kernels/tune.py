"""Times the configs of each autotuned kernel at the example's sizes, on memory of its own."""

import contextlib
import statistics
from collections.abc import Iterator, Mapping

import torch

from toolchain.compiler.codegen.sizes import SizeBindings
from toolchain.compiler.codegen.triton.emit.dependent_launch import Start
from toolchain.compiler.codegen.triton.scheduling.gpu import Gpu
from toolchain.compiler.codegen.triton.tune.launcher import Launcher
from toolchain.compiler.codegen.triton.user_kernels.compile import (
    UserVariant,
    compile_configs,
    triton_launches,
    tuning_key,
)
from toolchain.compiler.codegen.tuning.tuning_file import Winner, only_timer
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.plan import Buffer, Opaque, Plan, accesses
from toolchain.compiler.options import Progress

_LAUNCHES, _REPLAYS, _ROUNDS = 4, 5, 3


def tune_user_kernels(
    plan: Plan, sizes: SizeBindings, gpu: Gpu, known: Mapping[str, Winner], progress: Progress
) -> Iterator[dict[str, Winner]]:
    """Yields the winner for each kernel that has a choice and that `known` lacks."""
    for launch, code in triton_launches(plan):
        if len(code.configs) == 1 or (key := tuning_key(launch, code, gpu)) in known:
            continue
        compiled = compile_configs([(launch, code, config) for config in code.configs], gpu, progress)
        usable = {k: one for k, one in enumerate(compiled) if one and min(map(sizes.example, one.grid(launch))) > 0}
        if usable:
            times = _times(launch, usable, sizes)
            best, default = min(times, key=times.__getitem__), min(times)
            yield {
                key: Winner({"config": best}, times[best], times[default], launch.name, torch.cuda.get_device_name())
            }


def _staged(buffer: Buffer, sizes: SizeBindings) -> torch.Tensor:
    """Floats are random. Integers are zero, since a kernel may use them as indices."""
    count = max(sizes.example(sym.product(buffer.shape)), 1)
    values = torch.randn(count, device="cuda") if buffer.dtype.is_float else torch.zeros(count, device="cuda")
    return values.to(buffer.dtype.torch)


def _times(launch: Opaque, variants: Mapping[int, UserVariant], sizes: SizeBindings) -> dict[int, float]:
    """Returns the microseconds of each. Every launch starts from the same integers, as a kernel may count in them."""
    with contextlib.closing(Launcher()) as launcher, only_timer(), torch.random.fork_rng([torch.cuda.current_device()]):
        memory = {buffer: _staged(buffer, sizes) for buffer in dict(accesses(launch))}
        counters = [memory[b] for b in launch.outputs if b in launch.inputs and not b.dtype.is_float]
        scratch = torch.zeros(max(one.scratch_bytes for one in variants.values()) + 1, dtype=torch.uint8, device="cuda")
        arguments = [memory[buffer].data_ptr() for buffer, _ in accesses(launch)]
        arguments += [*map(sizes.example, launch.sizes), scratch.data_ptr()]

        def reset() -> None:
            for tensor in counters:
                tensor.zero_()

        def microseconds(variant: UserVariant) -> float:
            x, y, z = map(sizes.example, variant.grid(launch))
            queue = launcher.kernel(variant.cubin, variant.request.entry, (x, y, z), arguments, Start.AFTER)
            torch.cuda.synchronize()
            graph = launcher.record([reset, queue] * _LAUNCHES)
            return statistics.median(launcher.microseconds(graph, _REPLAYS) for _ in range(_ROUNDS)) / _LAUNCHES

        return {number: microseconds(variant) for number, variant in variants.items()}
