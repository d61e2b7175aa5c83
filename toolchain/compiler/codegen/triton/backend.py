"""The CUDA back end: Triton kernels, compiled to cubins that the model's library embeds."""

from collections.abc import Mapping, Sequence
from itertools import chain

from toolchain.compiler.codegen.backend import CubinLines, KernelCode
from toolchain.compiler.codegen.build.native import compile_object
from toolchain.compiler.codegen.sizes import SizeBindings
from toolchain.compiler.codegen.triton.compile.cubin_lines import model_lines, with_lines
from toolchain.compiler.codegen.triton.compile.embedding import embed_cubins
from toolchain.compiler.codegen.triton.compile.recipe import triton_recipe
from toolchain.compiler.codegen.triton.compile.variants import Variant, compile_to_fit
from toolchain.compiler.codegen.triton.compile.versions import triton_version
from toolchain.compiler.codegen.triton.emit.dependent_launch import weights_ahead
from toolchain.compiler.codegen.triton.scheduling.gpu import find_gpu
from toolchain.compiler.codegen.triton.scheduling.heuristics import choose, varying_rows
from toolchain.compiler.codegen.triton.scheduling.loop_schedules import SORT_RUN, TALLEST_PANEL
from toolchain.compiler.codegen.triton.tune.tuner import Winners, check_gpu, tune_plan
from toolchain.compiler.codegen.triton.user_kernels.compile import UserVariant, choose_variants, embed_variants
from toolchain.compiler.codegen.triton.user_kernels.tune import tune_user_kernels
from toolchain.compiler.codegen.tuning.staging import Weights
from toolchain.compiler.codegen.tuning.tuning_file import add_winners, read_winners
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.loops import Kernel, Kind
from toolchain.compiler.ir.plan import Launch, Opaque, Plan
from toolchain.compiler.ir.sym import Shape
from toolchain.compiler.options import Options, Progress
from toolchain.compiler.target import Target
from toolchain.errors import BuildError
from toolchain.trace.record.record import Provenance


class TritonBackend:
    def __init__(self, options: Options) -> None:
        self._gpu, self._options = find_gpu(options.arch), options
        asked = {"--inline-kernels": options.inline_kernels, "--math fast": options.math == "fast"}
        if flags := [flag for flag, given in asked.items() if given]:
            raise BuildError(f"{flags[0]} applies to CPU builds only, and this one is for CUDA")
        if options.tune:
            check_gpu(self._gpu)
        self._winners = Winners(read_winners(options.tuning, options.tune), self._gpu, options.tf32)
        self._variants: dict[Kernel, list[Variant]] = {}
        self._user_variants: dict[str, UserVariant] = {}
        self._ahead: dict[int, tuple[int, int]] = {}

    @property
    def target(self) -> Target:
        gpu = self._gpu
        return Target(
            "cuda",
            gpu.arch,
            panel=0,
            min_rows=gpu.processors,
            split_length=16384,
            sort_run=SORT_RUN,
            tallest_panel=TALLEST_PANEL,
            tf32=self._options.tf32,
            joins_neighbours=True,
            uses_gluon=gpu.uses_gluon,
            machine=gpu.host_machine,
            quantize_modes=("int8", "int4", "w8a8", *(("fp8",) if gpu.has_float8 else ())),
        )

    def tune(self, plan: Plan, sizes: SizeBindings, weights: Weights, progress: Progress) -> None:
        variants = self._compile(plan.kernels, progress)
        users = tune_user_kernels(plan, sizes, self._gpu, self._winners.entries, progress)
        for found in chain(users, tune_plan(plan, sizes, weights, variants, self._winners, progress)):
            self._winners = self._winners.including(found)
            if self._options.tuning:
                add_winners(self._options.tuning, found)

    def compile(self, plan: Plan, progress: Progress, record: Provenance | None = None) -> dict[str, KernelCode]:
        kernels = plan.kernels
        variants, lines = self._with_lines(self._compile(kernels, progress), record)
        self._ahead = weights_ahead(plan) if self._gpu.overlaps_launches else {}
        self._variants.update({kernels[name]: variants[name] for name in kernels})
        embedded = compile_object(embed_cubins(variants, self._gpu), machine=self._gpu.host_machine)
        self._user_variants = choose_variants(plan, self._gpu, self._winners.entries, progress)
        user_code = embed_variants(self._user_variants, sum(map(len, variants.values())), self._gpu)
        return {
            name: KernelCode(
                language="triton",
                source=_shown_source(name, variants[name]),
                declaration=f"extern const tc::CudaKernel {name};",
                objects=(embedded,),
                details=_details(variants[name]),
                tools={"triton": triton_version(), "ptxas": variants[name][0].cubin.ptxas},
                cubin_lines=lines[name],
                recipe=triton_recipe(name, variants[name], self._gpu),
            )
            for name in kernels
        } | user_code

    def integers(self, launch: Launch) -> Shape:
        return (*launch.sizes, *self._ahead.get(launch.handle, ()))

    def grid(self, launch: Launch | Opaque) -> Shape:
        """The number of blocks under whichever schedule the launch's sizes select."""
        if isinstance(launch, Opaque):
            return self._user_variants[launch.name].grid(launch) if launch.name in self._user_variants else ()
        *smaller, last = self._variants[launch.kernel]
        grid = last.source.grid
        for variant in reversed(smaller):
            selected = sym.le(varying_rows(launch.kernel), int(variant.choice.most_rows))
            grid = selected * variant.source.grid + (1 - selected) * grid
        return (sym.substitute(grid, shapes.bind(launch.sizes, "n")),)

    def _compile(self, kernels: Mapping[str, Kernel], progress: Progress) -> dict[str, list[Variant]]:
        self._check_float8(kernels)
        slowest_first = sorted(kernels, key=lambda name: kernels[name].kind not in (Kind.ATTENTION, Kind.CONTRACTION))
        wanted = [
            (name, kernels[name], self._winners.apply(kernels[name], choice))
            for name in slowest_first
            for choice in choose(kernels[name], self._gpu, self._options.tf32)
        ]
        variants: dict[str, list[Variant]] = {name: [] for name in kernels}
        for (name, *_), variant in zip(wanted, compile_to_fit(wanted, self._gpu, progress)):
            variants[name].append(variant)
        return variants

    def _check_float8(self, kernels: Mapping[str, Kernel]) -> None:
        for name, kernel in kernels.items():
            if not self._gpu.has_float8 and any(value.dtype.is_float8 for value in kernel.body):
                raise BuildError(
                    f"the model uses float8 (in {name}), which {self._gpu.arch} lacks. Build for sm_89 or later or for "
                    "the CPU, or quantise the model to int8 or int4"
                )

    def _with_lines(
        self, variants: Mapping[str, Sequence[Variant]], record: Provenance | None
    ) -> tuple[dict[str, list[Variant]], dict[str, tuple[CubinLines, ...]]]:
        """A kernel that several launches share has the lines of the first."""
        first = {launch.name: launch for launch in reversed(record.launches)} if record else {}
        shipped, lines = {}, {}
        for name, compiled in variants.items():
            place_of = model_lines(record, first[name]) if record else None
            pairs = [with_lines(variant, place_of, self._gpu.capability) for variant in compiled]
            shipped[name], lines[name] = [variant for variant, _ in pairs], tuple(one for _, one in pairs if one)
        return shipped, lines


def _shown_source(name: str, variants: Sequence[Variant]) -> str:
    parts = []
    for variant in variants:
        schedule, limit = variant.choice.schedule, variant.choice.most_rows
        note = f"# {variant.source.grid} programs of {schedule.warps} warps, {schedule.stages} pipeline stages"
        if variant is not variants[-1]:
            note += f"; launched if {varying_rows(variant.kernel)} <= {limit}"
        if variant.library:
            note += "\n# Where cuBLASLt is installed, the launch calls it instead."
        parts.append(f"{note}\n{variant.source.module(name)}")
    return "\n\n".join(parts)


def _details(variants: Sequence[Variant]) -> dict[str, int | str]:
    """Of a kernel with several schedules, the figures of the one for the most rows."""
    cubin = variants[-1].cubin
    library: dict[str, int | str] = {"library": "cuBLASLt"} if variants[-1].library else {}
    return library | {
        "entry": variants[-1].entry,
        "schedules": len(variants),
        **cubin.figures(),
    }
