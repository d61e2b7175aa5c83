"""The profile that `tc generate --profile` prints."""

from toolchain.cli.render.output import Column, Printer
from toolchain.cli.render.profile import print_lines, print_slowest_first
from toolchain.tools.generate import GenerateResult
from toolchain.trace import units

_LAUNCH = (Column("launch", style="cyan"), Column("module", wraps=True), Column("line", style="green", wraps=True))


def print_generation_profile(result: GenerateResult, top: int) -> None:
    out = Printer()
    for function in result.functions or ():
        each = units.duration(function.time_us / function.calls)
        calls, launches = units.counted(function.calls, "call"), units.counted(len(function.launches), "launch")
        out.heading(f"{function.name}: {units.duration(function.time_us)} in {calls} of {each}, with {launches}")
        rows = [(one, [one.key, units.module(one.module), units.location(one.line)]) for one in function.launches]
        print_slowest_first(out, _LAUNCH, rows, top)
        if function.lines:
            out.line()
            print_lines(out, function.lines, top)
    prompt, new = (
        units.counted(sum(result.prompt_tokens), "token"),
        units.counted(sum(map(len, result.tokens)), "token"),
    )
    out.line()
    out.fields(
        [
            ("first token", f"after {units.duration(result.first_token_seconds * 1e6)}"),
            ("prompt", f"{prompt}, at {result.prompt_tokens_per_second:,.1f} a second"),
            ("generated", f"{new}, at {result.tokens_per_second:,.1f} a second"),
            ("seed", "" if result.seed is None else str(result.seed)),
            ("split", "estimated: `tc run --function decode --by line` measures the split of fused launches"),
        ]
    )
