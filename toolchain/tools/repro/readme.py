"""The README.md of a repro folder."""

from toolchain.artifact.manifest import Manifest
from toolchain.artifact.recipes import TritonSchedule
from toolchain.tools.repro.result import ReproResult
from toolchain.trace import units

_CPU = """\
It needs a C++17 compiler and Python's standard library. `--threads N` sets the threads, and `CXX` and `CXXFLAGS` the
compiler and more flags.

| File | Holds |
|---|---|
| `kernel.cpp` | the kernel: edit it, and run again |
| `library/` | the vector functions and the drivers that it calls, which may be edited too |
| `launch.json` | the operands, the size parameters and the compiler's flags |
| `runtime/` | tc's thread pool, and the harness that calls the kernel |"""

_CUDA = """\
It needs an NVIDIA GPU, Triton and PyTorch.

| File | Holds |
|---|---|
| `kernel.py` | the kernel: edit it, and run again |
| `launch.json` | the grid, the compiler's options and the arguments, which may be edited too |
| `worker.py` | how tc compiles a kernel, with its way around a fault of ptxas |"""

_TEXT = """\
# {key}

One launch of a model that tc compiled, with the inputs that it had in a real run.

    python run.py

This compiles the kernel, compares its results with the captured ones, and times it. The exit status is 0 if they match,
1 if they do not, and 2 if it cannot run. `--help` lists the options.

{device_part}
| `data/` | each operand's memory before the launch, and as `.expected.bin` after it. This includes real weights |

Alone, the kernel finds its data in the cache, so it may be faster than in the model's profile.

{facts}
"""


def readme(result: ReproResult, manifest: Manifest, schedule: TritonSchedule | None) -> bytes:
    facts = [
        ("module", units.module(result.module)),
        ("line", units.quoted_line(result.line)),
        ("built for", f"{manifest.device} ({manifest.arch})"),
        ("built by", ", ".join(f"{name} {version}" for name, version in manifest.producer.items())),
        ("call", f"{result.call} of {result.calls}" if result.calls > 1 else ""),
        ("failure", result.failure or ""),
        ("note", "the model calls cuBLASLt instead, where installed" if schedule and schedule.uses_library else ""),
    ]
    for one in result.operands:
        use = f"{'written' if one.written else 'read'}, {one.space}{f', {one.node}' if one.node else ''}"
        facts.append((one.name, f"{units.tensor(one.dtype, one.shape)}, strides {list(one.strides)}: {use}"))
    # The model's own text stays inside an indented block, where Markdown gives no character a meaning.
    lines = [f"    {name:<10} {_printable(text)}" for name, text in facts if text]
    device_part = _CUDA if schedule else _CPU
    return _TEXT.format(key=result.key, device_part=device_part, facts="\n".join(lines)).encode()


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in " ".join(text.split()))
