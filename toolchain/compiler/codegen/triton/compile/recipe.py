"""States how a Triton kernel is compiled and launched, for the artifact."""

from collections.abc import Sequence

from toolchain.artifact.recipes import TritonRecipe, TritonSchedule
from toolchain.compiler.codegen.triton.compile.variants import Variant, request_for
from toolchain.compiler.codegen.triton.scheduling.gpu import Gpu
from toolchain.compiler.codegen.triton.scheduling.heuristics import varying_rows


def triton_recipe(name: str, variants: Sequence[Variant], gpu: Gpu) -> TritonRecipe:
    schedules = []
    for variant in variants:
        request = request_for(variant.source, name, variant.choice.schedule, gpu)
        schedules.append(
            TritonSchedule(
                module=request.module,
                signature=dict(request.signature),
                options=request.options,
                most_rows=None if variant is variants[-1] else int(variant.choice.most_rows),
                workspace_bytes=variant.workspace_bytes,
                uses_library=variant.library is not None,
            )
        )
    return TritonRecipe(str(varying_rows(variants[0].kernel)) if len(variants) > 1 else 0, tuple(schedules))
