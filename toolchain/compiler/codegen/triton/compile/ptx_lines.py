"""Gives each instruction of a kernel's PTX a line of the kernel's own function. The worker runs this file by its path.

It changes nothing that ptxas's choice of instructions depends on.
"""

import re
from collections import defaultdict
from collections.abc import Callable

_LOCATION = re.compile(r"^(!\d+) = (distinct )?!DILocation\((.*?)(?:, inlinedAt: (!\d+))?\)$", re.MULTILINE)
_FILE = re.compile(r"!DIFile\(.*\)")
_SCOPES = re.compile(r"\$L__(tmp|func_begin|func_end)\d+:|\.section\s+\.debug_\w+\s*\{[^}]*\}")
_INLINE_ASSEMBLY = re.compile(r"// begin inline asm.*?// end inline asm", re.DOTALL)
_DIRECTIVE = re.compile(r"\.loc\s+\d+ (\d+) .*")
_INSTRUCTION = re.compile(r"\n\t([a-z][\w.]*)\s+(%\w+),(.*)")  # its opcode, its result and its operands
_REGISTER = re.compile(r"%\w+")


def with_kernel_lines(make_ptx: Callable[..., str], module: str) -> Callable[..., str]:
    """Wraps Triton's step from LLVM's IR to PTX, for the kernel whose source is `module`."""
    forks = {f"line: {k}" for k, line in enumerate(module.splitlines(), 1) if "gl.warp_specialize(" in line}

    def changed(backend: object, llvm_ir: str, *rest: object) -> str:
        ptx = make_ptx(backend, _with_outermost_lines(llvm_ir, forks), *rest)
        # The labels of scopes can change the order that ptxas gives the instructions, and the lines need none.
        ptx = _SCOPES.sub("", ptx)
        # Triton 3.9's LLVM counts the lines of inline assembly on from the line that holds it, into other statements.
        ptx = _INLINE_ASSEMBLY.sub(lambda found: _DIRECTIVE.sub("", found[0]), ptx)
        return _with_lost_lines(ptx)

    return changed


def _with_outermost_lines(llvm_ir: str, forks: set[str]) -> str:
    """The IR with the line of the kernel's own call on all inlined code, and with no file's path.

    The functions that one of the `forks` starts count as the kernel's own.
    """
    locations = {name: (fields, caller) for name, _, fields, caller in _LOCATION.findall(llvm_ir)}

    def outermost(found: re.Match[str]) -> str:
        fields, caller = locations[found[1]]
        while caller:
            inner, (fields, caller) = fields.partition(",")[0], locations[caller]
            line, _, rest = fields.partition(",")
            if not caller and line in forks and inner.startswith("line: "):
                fields = f"{inner},{rest}"
        return f"{found[1]} = {found[2] or ''}!DILocation({fields})"

    return _FILE.sub('!DIFile(filename: "kernel.py", directory: "")', _LOCATION.sub(outermost, llvm_ir))


def _with_lost_lines(ptx: str) -> str:
    """LLVM gives line 0 to an instruction that it moves past a branch, which would then count for its neighbour.

    It moves the work for a thread's later elements, while that for the first keeps its lines. So such an instruction
    gets the earliest line that has its opcode and does not come before the lines of its operands.
    """
    head, *rest = _DIRECTIVE.split(ptx)
    runs = [(int(line), text) for line, text in zip(rest[::2], rest[1::2])]
    if all(line for line, _ in runs):
        return ptx
    made_at: dict[str, int] = {}
    lines_with: dict[str, set[int]] = defaultdict(set)

    def located(found: re.Match[str]) -> str:
        opcode, result, operands = found.groups()
        if not (after := max((made_at.get(name, 0) for name in _REGISTER.findall(operands)), default=0)):
            return found[0]
        made_at[result] = min((line for line in lines_with[opcode] if line >= after), default=after)
        return f"\n\t.loc 1 {made_at[result]} 0{found[0]}"

    parts = [head]
    for line, text in runs:
        if line:
            for opcode, result, _ in _INSTRUCTION.findall(text):
                made_at[result] = line
                lines_with[opcode].add(line)
        parts.append(f".loc 1 {line} 0{text}" if line else _INSTRUCTION.sub(located, text))
    return "".join(parts)
