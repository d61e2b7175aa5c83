"""The GPU probes, in PTX, which the driver compiles. Each is `tc_probe(data, mask, trips)`, and loops `trips` times."""

from collections.abc import Sequence
from typing import NamedTuple

THREADS = 256
_CHAINS = 8  # independent sums, which hide an instruction's latency
_TYPES = {"bfloat16": "bf16", "float16": "f16", "tf32": "tf32"}


class Probe(NamedTuple):
    instructions: str
    text: str
    work: int  # FLOPs or bytes, for each block and trip
    blocks: int  # for each multiprocessor
    trips: int  # about a millisecond's worth


def compute_probes(arithmetic: str, capability: int) -> list[Probe]:
    """Returns a probe for every way in which such a GPU can do this arithmetic."""
    if arithmetic == "float32":
        return [_fma("f32")]
    if arithmetic == "float64":
        shape = (16, 8, 8) if capability >= 90 else (8, 8, 4)
        return [_fma("f64"), _mma("f64", shape, capability)]
    kind, depth = _TYPES[arithmetic], 8 if arithmetic == "tf32" else 16
    return [_mma(kind, (16, 8, depth), capability), *([_wgmma(kind, depth)] if capability == 90 else [])]


def memory_probe() -> Probe:
    """The grid reads on through `data`, past the first-level cache. `mask` is its size less one."""
    start = [
        ".reg .u64 at, step, address; .reg .u32 block, thread, blocks, v<16>;",
        "mov.u32 block, %ctaid.x; mov.u32 thread, %tid.x; mov.u32 blocks, %nctaid.x;",
        f"mad.lo.u32 thread, block, {THREADS}, thread; mul.wide.u32 at, thread, 16;",
        f"mul.wide.u32 step, blocks, {16 * THREADS};",
    ]
    loads = [
        "and.b64 at, at, mask; add.u64 address, data, at; add.u64 at, at, step; "
        f"ld.global.cg.v4.u32 {_registers('v', 4 * k, 4)}, [address];"
        for k in range(4)
    ]
    trip = [*loads, *(f"xor.b32 s0, s0, v{k};" for k in range(16))]
    return Probe("loads", _kernel("b32", 1, start, trip), 64 * THREADS, 4, 256)


def _fma(kind: str) -> Probe:
    trip = [f"fma.rn.{kind} s{k}, s{k}, x, x;" for k in range(_CHAINS)] * 16
    return Probe("FMA", _kernel(kind, _CHAINS, [], trip), 2 * len(trip) * THREADS, 4, 1024 if kind == "f32" else 256)


def _mma(kind: str, shape: tuple[int, int, int], capability: int) -> Probe:
    rows, columns, depth = shape
    wide, packed = ("f64", 1) if kind == "f64" else ("f32", 1 if kind == "tf32" else 2)
    sums, operand = rows * columns // 32, "x" if kind == "f64" else "word"
    a, b = (f"{{{', '.join([operand] * (side * depth // 32 // packed))}}}" for side in (rows, columns))
    instruction = f"mma.sync.aligned.m{rows}n{columns}k{depth}.row.col.{wide}.{kind}.{kind}.{wide}"
    chains = (_registers("s", k * sums, sums) for k in range(_CHAINS))
    trip = [f"{instruction} {chain}, {a}, {b}, {chain};" for chain in chains] * 4
    text = _kernel(wide, _CHAINS * sums, [], trip, "sm_90" if capability >= 90 else "sm_80")
    return Probe("mma.sync", text, 2 * rows * columns * depth * len(trip) * THREADS // 32, 2, 1024)


def _wgmma(kind: str, depth: int) -> Probe:
    """Hopper reaches its peak only with these. Both operands are tiles in shared memory, with 128-byte swizzling."""
    start = [
        ".shared .align 1024 .b8 tiles[40960]; .reg .u32 base; .reg .u64 a, b; .reg .pred yes;",
        "mov.u32 base, tiles; and.b32 base, base, 0x3ffff; shr.u32 base, base, 4; cvt.u64.u32 a, base;",
        f"or.b64 a, a, {1 << 62 | 64 << 32 | 1 << 16}; add.u64 b, a, 512; setp.eq.u32 yes, 0, 0;",
    ]
    instruction = f"wgmma.mma_async.sync.aligned.m64n256k{depth}.f32.{kind}.{kind}"
    transposes = "" if kind == "tf32" else ", 0, 0"  # only the 16-bit forms have these operands
    products = [f"{instruction} {_registers('s', 0, 128)}, a, b, yes, 1, 1{transposes};"] * 16
    waits = ["wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0;"]
    text = _kernel("f32", 128, start, ["wgmma.fence.sync.aligned;", *products, *waits], "sm_90a")
    return Probe("wgmma", text, 2 * 64 * 256 * depth * len(products) * THREADS // 128, 1, 512)


def _registers(name: str, first: int, count: int) -> str:
    return f"{{{', '.join(f'{name}{k}' for k in range(first, first + count))}}}"


def _kernel(kind: str, sums: int, start: Sequence[str], trip: Sequence[str], target: str = "sm_80") -> str:
    """The sums start from values that the compiler cannot know, and are stored under a condition that never holds."""
    convert = "mov.b32" if kind == "b32" else f"cvt.rn.{kind}.u32"
    lines = [
        f".version {'7.0' if target == 'sm_80' else '8.0'}",
        f".target {target}",
        ".address_size 64",
        ".visible .entry tc_probe(.param .u64 p_data, .param .u64 p_mask, .param .u64 p_trips)",
        f".maxntid {THREADS}, 1, 1 {{",
        f".reg .u64 data, mask; .reg .b32 trips, word; .reg .pred again, never; .reg .{kind} x, s<{sums}>;",
        "ld.param.u64 data, [p_data]; ld.param.u64 mask, [p_mask]; ld.param.u32 trips, [p_trips];",
        f"setp.eq.u32 never, trips, 0; mov.u32 word, %tid.x; {convert} x, word;",
        *(f"add.u32 word, word, trips; {convert} s{k}, word;" for k in range(sums)),
        *start,
        "loop:",
        *trip,
        "sub.u32 trips, trips, 1; setp.ne.u32 again, trips, 0; @again bra.uni loop;",
        *(f"@never st.global.{kind} [data + {8 * k}], s{k};" for k in range(sums)),
        "ret;",
        "}",
    ]
    return "\n".join(lines) + "\n"
