"""Compiles kernel.cpp, runs it on the captured inputs, checks its results and times it."""

import ctypes
import faulthandler
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from toolchain.tools.repro.program import captured

FOLDER = Path(__file__).resolve().parent
MARGIN = 4096  # bytes on either side of a block, in which a stray store is noticed


def find_compiler() -> list[str]:
    """Returns the compiler's command: $CXX, or a usual one."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    captured.give_up(f"there is no C++ compiler {chosen[0] if chosen else 'here'}: install g++, or name one in CXX")


def check_processor(launch: captured.Json) -> None:
    if launch["machine"] != os.uname().machine:
        captured.give_up(f"the kernel is for {launch['machine']}, and this machine is {os.uname().machine}")
    wanted = {flag[2:] for flag in launch["units"][0]["flags"] if flag.startswith("-m") and "=" not in flag}
    if lacking := sorted(wanted - set(Path("/proc/cpuinfo").read_text(encoding="utf-8").split())):
        captured.give_up(f"the kernel is for {launch['arch']}, and this processor lacks {', '.join(lacking)}")


def build(launch: captured.Json, cache: Path) -> Path:
    """Compiles and links what has changed since the last time, and returns the library."""
    compiler = [*find_compiler(), *shlex.split(os.environ.get("CXXFLAGS", ""))]
    shared = sorted(path for name in ("library", "runtime") for path in (FOLDER / name).rglob("*") if path.is_file())
    shared_text = b"".join(path.read_bytes() for path in [*shared, *sorted(FOLDER.glob("*.h"))])

    def make(arguments: list[str], text: bytes, suffix: str) -> Path:
        digest = hashlib.sha256(repr([*compiler, *arguments]).encode() + text).hexdigest()
        made, draft = cache / f"{digest[:16]}{suffix}", cache / f"{digest[:16]}.{os.getpid()}.part"
        if not made.exists():
            if subprocess.run([*compiler, *arguments, "-o", draft], cwd=FOLDER).returncode:
                captured.give_up("the C++ compiler failed")
            draft.replace(made)
        return made

    def compile_unit(unit: captured.Json) -> Path:
        arguments = [*unit["flags"], "-Ilibrary", "-Iruntime", "-c", unit["file"]]
        return make(arguments, (FOLDER / unit["file"]).read_bytes() + shared_text, ".o")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [str(path) for path in pool.map(compile_unit, launch["units"])]
    return make(["-shared", "-Wl,-z,defs", *objects, "-pthread", "-lm"], b"", ".so")


def load(launch: captured.Json) -> ctypes.CDLL:
    """Keeps its objects in build/, or nowhere if this folder is read-only."""
    try:
        (FOLDER / "build").mkdir(exist_ok=True)
        tempfile.TemporaryFile(dir=FOLDER / "build").close()
    except OSError:
        with tempfile.TemporaryDirectory() as cache:
            return ctypes.CDLL(str(build(launch, Path(cache))))
    return ctypes.CDLL(str(build(launch, FOLDER / "build")))


class Block:
    """Memory for one operand, or for several that overlap."""

    def __init__(self, library: ctypes.CDLL, description: captured.Json) -> None:
        self.before = captured.read_block(FOLDER, description, "before")
        self.is_overwritten = description["before"] is not None and description["after"] is not None
        self._lead = MARGIN + description["remainder"]
        size = self._lead + len(self.before) + MARGIN
        if not (start := library.allocate(ctypes.c_int64(size))):
            captured.give_up("out of memory")
        ctypes.memset(start, captured.UNWRITTEN, size)
        self.address = start + self._lead
        self.restore()

    def restore(self) -> None:
        ctypes.memmove(self.address, self.before, len(self.before))

    def read(self) -> bytes:
        return bytes((ctypes.c_char * len(self.before)).from_address(self.address))

    def has_clean_margins(self) -> bool:
        margins = ctypes.string_at(self.address - self._lead, self._lead)
        margins += ctypes.string_at(self.address + len(self.before), MARGIN)
        return set(margins) == {captured.UNWRITTEN}


def main() -> None:
    parser = captured.option_parser(__doc__)
    parser.add_argument("--threads", type=int, default=0, metavar="N", help="(default: every processor)")
    options = parser.parse_args()
    if not 0 <= options.threads <= 1024:
        parser.error("--threads takes a number from 1 to 1024")
    launch = captured.read_launch(FOLDER)
    print(launch["key"], flush=True)
    check_processor(launch)
    try:
        library = load(launch)
    except OSError as error:
        captured.give_up(f"cannot build the kernel: {error}")
    library.allocate.restype, library.launch.restype = ctypes.c_void_p, ctypes.c_double
    if not (threads := library.start_threads(options.threads)):
        captured.give_up("cannot start the threads")

    blocks = [Block(library, description) for description in launch["blocks"]]
    addresses = [blocks[operand["block"]].address + operand["offset"] for operand in launch["operands"]]
    buffers = (ctypes.c_void_p * len(addresses))(*addresses)
    sizes = (ctypes.c_int64 * len(launch["sizes"]))(*launch["sizes"])
    failure = (ctypes.c_int64 * 3)()  # whether a check failed, which one, and on what value

    def run() -> float:
        for block in blocks:
            if block.is_overwritten:
                block.restore()
        return library.launch(buffers, sizes, failure)

    faulthandler.enable(sys.stderr)
    run()
    failed = (failure[1], failure[2]) if failure[0] else None
    matches = captured.check(FOLDER, launch, lambda number: blocks[number].read(), failed, options.tolerance)
    for operand in launch["operands"]:
        if not blocks[operand["block"]].has_clean_margins():
            print(f"  {operand['name']}: MISMATCH, since the kernel wrote outside it")
            matches = False
    captured.report_time(run, options.runs, f"on {threads} thread{'s' * (threads > 1)}")
    captured.finish(matches)


if __name__ == "__main__":
    main()
