"""`toolchain.generate`: generates from an artifact and, with no rebuild, profiles that generation."""

import secrets
from typing import Any

import msgspec
from msgspec.structs import asdict

from toolchain.artifact.manifest import Function
from toolchain.runtime.generation.calls import LaunchLog
from toolchain.runtime.generation.generator import Generated, TextListener, checked_sampling
from toolchain.runtime.model import Model, load
from toolchain.tools.arguments import PathArgument, as_path, reporting_os_errors, thread_count, whole_number
from toolchain.tools.builds import optional_record, summarize_launches
from toolchain.trace.profile.times import TimeGroup, by_origin
from toolchain.trace.record.json_io import Count, Quantity
from toolchain.trace.record.launch import LaunchSummary
from toolchain.trace.record.record import Provenance

DEFAULT_TOKENS = 256


class GenerationLaunch(LaunchSummary, frozen=True, kw_only=True):
    """A launch, with its time over a whole generation."""

    calls: Count
    time_us: Quantity
    share: Quantity  # of its function's time


class FunctionProfile(msgspec.Struct, frozen=True):
    """What one function did in a generation."""

    name: str
    calls: Count
    time_us: Quantity  # in its launches
    launches: list[GenerationLaunch]  # in handle order
    lines: list[TimeGroup]  # slowest first; a fused launch is split by estimate


class GenerateResult(Generated, frozen=True, kw_only=True):
    artifact: str
    seed: int | None  # null if the tokens were not drawn
    functions: list[FunctionProfile] | None  # with a profile: those that ran


@reporting_os_errors()
def generate(
    path: PathArgument,
    prompts: object = None,
    *,
    max_new_tokens: int = DEFAULT_TOKENS,
    temperature: float = 0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    ignore_eos: bool = False,
    chat: bool = False,
    audio: object = None,
    on_text: TextListener | None = None,
    profile: bool = False,
    threads: int | None = None,
) -> GenerateResult:
    """Loads an artifact and calls `Model.generate`, which describes most arguments.

    seed: by default a new one, which the result holds.
    profile: generates three times: to warm up, for the speeds, and to time each launch.
    threads: on the CPU; by default every processor that the process may use.
    """
    sampling = checked_sampling(max_new_tokens, temperature, top_k, top_p, ignore_eos)
    seed = secrets.randbits(32) if seed is None else whole_number("seed", seed, 0, 2**64 - 1)
    with load(as_path("path", path), thread_count(threads)) as model, model.generator() as generator:
        read = generator.prompts.read(prompts, chat, audio)

        def run(**observers: Any) -> Generated:
            model.seed(seed)
            return generator.run(read, sampling, **observers)

        done, functions = run(on_text=on_text if generator.text.is_available else None), None
        if profile:
            done, log, record = run(), LaunchLog(), optional_record(model.artifact)
            run(log=log)
            ran = (function for function in model.manifest.functions if log.calls[function.name])
            functions = [_function_profile(model, record, function, log) for function in ran]
    return GenerateResult(
        **asdict(done), artifact=str(model.artifact.path), seed=seed if temperature else None, functions=functions
    )


def _function_profile(model: Model, record: Provenance | None, function: Function, log: LaunchLog) -> FunctionProfile:
    record = record and record.narrowed(function.handles)
    summaries = summarize_launches(model.manifest, record, function.handles)
    times = {one.key: log.microseconds.get(one.key, 0.0) for one in summaries}
    total = sum(times.values())
    launches = [
        GenerationLaunch(**asdict(one), calls=log.runs[one.key], time_us=time, share=time / total if total else 0.0)
        for one, time in zip(summaries, times.values())
    ]
    lines = by_origin(record, times, "line") if record else []
    return FunctionProfile(function.name, log.calls[function.name], total, launches, lines)
