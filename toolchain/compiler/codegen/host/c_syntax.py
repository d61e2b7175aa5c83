"""How the wrapper spells sizes, strings and names in C++."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from toolchain.compiler.codegen.build.cache import content_key
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.sym import Atom, Sym

_ATOMS = {
    "div": "floor_div({}, {})",
    "mod": "floor_mod({}, {})",
    "max": "maximum({}, {})",
    "nonneg": "int64_t({} >= 0)",
}
_INT64_LIMIT = 2**63


def c_name(prefix: str, name: str) -> str:
    """A readable identifier. The prefix keeps it clear of keywords and macros; it need not be unique."""
    return f"{prefix}_{re.sub('[^0-9A-Za-z]+', '_', name).strip('_')}"


def c_symbol(name: str) -> str:
    """The enumerator for a size symbol. Different names give different enumerators."""
    return "s_" + re.sub("[^0-9A-Za-z]", lambda match: f"_{ord(match[0]):x}_" if match[0] != "_" else "__", name)


def c_expr(e: Sym, index: Callable[[str], str] = c_symbol) -> str:
    """An int64 expression that reads each symbol from an array named `size`, at its `index`."""

    def spelling(atom: Atom, args: Sequence[str]) -> str:
        return f"size[{index(atom.name)}]" if atom.name else _ATOMS[atom.kind].format(*args)

    return c_bound(e) if isinstance(e, int) else sym.render(e, spelling)


def c_bound(value: float) -> str:
    """An integer, or the nearest that int64 holds."""
    if value >= _INT64_LIMIT - 1:
        return "INT64_MAX"
    return "INT64_MIN" if value <= -_INT64_LIMIT else str(int(value))


def c_dtype(name: str) -> str:
    return f"TC_{name.upper()}"


def c_list(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def c_string(text: str) -> str:
    """Returns a C++ string literal on one line of ASCII.

    "::run_impl" is escaped, because tlparse searches the wrapper for that text.
    """

    def escaped(byte: int) -> str:
        if chr(byte) in '"\\':
            return "\\" + chr(byte)
        return chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}"

    body = "".join(map(escaped, text.encode(errors="replace")))
    return '"' + body.replace("??", "?\\?").replace("::run_impl", ":\\072run_impl") + '"'


def c_symbols(*exprs: Sym) -> str:
    """A list of the enumerators of the size symbols that the expressions read."""
    return c_list(map(c_symbol, sorted(sym.names(*exprs))))


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def c_function(head: str, body: Iterable[str]) -> list[str]:
    return [f"{head} {{", *indented(body), "}"]


def or_fail(call: str, guard: Sym = 1) -> str:
    """A statement that makes the call where `guard` holds, and returns false if the call does."""
    condition = f"!{call}" if guard == 1 else f"({c_expr(guard)}) && !{call}"
    return f"if ({condition}) return false;"


def embedded_file(name: str, path: Path) -> list[str]:
    """Returns C++ that defines `name` as an array of the file's bytes, and a zero after them."""
    escaped = "".join(f"\\\\{byte:03o}" for byte in bytes(path))
    return [
        f"// {content_key(path.read_bytes())}",  # an object is cached by its text, which must change with the file
        f'asm(".pushsection .rodata\\n.balign 64\\n{name}: .incbin \\"{escaped}\\"\\n.byte 0\\n.popsection");',
        f'extern "C" __attribute__((visibility("hidden"))) const unsigned char {name}[];',
    ]
