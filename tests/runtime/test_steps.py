"""Every kind of step, sizes, and failures."""

import numpy as np
import pytest
import torch

from tests.runtime.handmade import Handmade, accumulator
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.plan import Branch, CheckSizes, Failure, Loop, ReadSize, SetSize, Space
from toolchain.errors import IndexRangeError, InputError, RunError, UnsupportedError
from toolchain.runtime.model import load


def floats(*values):
    return np.array(values, np.float32)


@pytest.fixture(scope="module")
def linked(tmp_path_factory):
    """(x[3n], y[n + 2], z[k, k*n]) -> 4x through the arena, for even k."""
    m, n, k = Handmade(), sym.size("n", 2, 100_000), sym.size("k")
    x, t = m.input("x", (3 * n,)), m.temporary((3 * n,))
    m.input("y", (n + 2,))
    m.input("z", (k, k * n))
    steps = [m.add(x, x, t), m.add(t, t, m.output("out", (3 * n,))), CheckSizes(sym.eq(k % 2, 0), "k is even", "check")]
    examples = (torch.ones(12), torch.ones(6), torch.ones(2, 8))
    with load(m.build(tmp_path_factory.mktemp("linked") / "m.tc", steps, examples)) as model:
        yield model


def zeros(*shapes):
    return [np.zeros(shape, np.float32) for shape in shapes]


def test_symbols_come_from_formulas_and_the_arena_grows(linked):
    for n in (2, 50_000, 3, 100_000):
        x = np.arange(3 * n, dtype=np.float32)
        np.testing.assert_array_equal(linked(x, *zeros(n + 2, (0, 0))), 4 * x)


def test_manifest_counts_are_taken_at_the_example(linked):
    manifest = linked.manifest
    assert {(s.name, s.min, s.max, s.example) for s in manifest.symbols} == {("n", 2, 100_000, 4), ("k", 0, None, 2)}
    assert (manifest.arena_bytes, manifest.arena_formula) == (48, "12*n")
    assert [launch.flops for launch in manifest.launches] == [12, 12]
    assert [port.shape for port in manifest.inputs] == [("3*n",), ("n + 2",), ("k", "k*n")]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (
            (13, 6, (2, 8)),
            "input 'x' has shape [13], but dimension 0 must be 3*n for a whole number n from 2 to 100000",
        ),
        ((3, 3, (2, 2)), "n from 2 to 100000"),
        ((12, 7, (2, 8)), "'y' has shape [7], but dimension 0 must be 6: it is n + 2, and other dimensions give n = 4"),
        ((12, 6, (2, 9)), "dimension 1 must be 8: it is k*n, and other dimensions give k = 2, n = 4"),
        ((12, 6, 8), "input 'z' has rank 1 and shape [8], but the model takes rank 2 and shape [?, ?]"),
        ((12, 6, (1,) * 20), "input 'z' has rank 20"),
        ((12, 6, (1, 4)), "k is even (here k = 1)\n  at model.py:7, in forward\n    secret()"),
    ],
)
def test_wrong_sizes_are_explained(linked, shapes, message):
    with pytest.raises(InputError) as caught:
        linked(*zeros(*shapes))
    assert message in str(caught.value)
    assert linked(*zeros(12, 6, (2, 8))).shape == (12,)


def test_sizes_that_no_dimension_decides_are_refused(tmp_path):
    m = Handmade()
    m.input("x", (sym.size("a") * sym.size("b"),))
    with pytest.raises(UnsupportedError, match="do not decide a, b"):
        m.build(tmp_path / "m.tc", [])
    assert list(tmp_path.iterdir()) == []


def test_size_checks_come_before_any_write(tmp_path):
    m, n = Handmade(), sym.size("n")
    x = m.input("x", (n,), mutated=True)
    model = load(m.build(tmp_path / "m.tc", [m.add(x, x, x), CheckSizes(sym.le(n, 2), 'a "quoted" ??/ é\n', "check")]))
    data = floats(1, 2, 3)
    with pytest.raises(InputError, match=r'a "quoted" \?\?/ é\n \(here n = 3\)'):
        model(data)
    assert model(data[:2]) == () and model(data[:0]) == ()
    assert data.tolist() == [2, 4, 3]


def test_state_persists_per_instance_and_resets(tmp_path):
    path = accumulator(tmp_path / "m.tc")
    first, second = load(path), load(path)
    one = floats(1, 1, 1)
    assert [first(one, one)[0][0] for _ in range(3)] == [12, 13, 14]
    assert second(one, one)[0].tolist() == [12, 23, 34]
    first.reset()
    assert (first(one, one)[0][0], second(one, one)[0][0]) == (12, 13)


@pytest.mark.parametrize("provenance", [1, 0])
def test_a_failed_kernel_stops_the_run_and_names_its_place(tmp_path, provenance):
    m = Handmade()
    x, state = m.input("x", (2,)), m.weight(torch.zeros(2), Space.STATE)
    failures = (Failure("index {value} is 100% beyond {value}", "node_1", True), Failure("x < 0", "check", False))
    steps = [m.launch("require_below", [x], [2, 50], failures=failures), m.add(state, x, state)]
    path = m.build(tmp_path / "m.tc", [*steps, m.copy(state, m.output("y", (2,)))], provenance=provenance)
    model = load(path.rename(tmp_path / "without its trace folder.tc"))
    with pytest.raises(IndexError) as caught:
        model(floats(1, 77))
    line = "\n  at model.py:101, in forward\n    secret()" if provenance else ""
    assert str(caught.value) == "index 77 is 100% beyond 77\n  in launch require_below:1" + line
    with pytest.raises(RunError, match="x < 0") as caught:
        model(floats(-1, 77))
    assert not isinstance(caught.value, IndexRangeError | InputError)
    assert ("model.py:7," in str(caught.value)) == bool(provenance)
    assert model(floats(1, 2)).tolist() == [1, 2]


def test_a_kernel_that_runs_out_of_memory_says_so(tmp_path):
    m = Handmade()
    with pytest.raises(RunError, match="out of memory: cannot allocate 12345 bytes\n  in launch lack_memory:1"):
        load(m.build(tmp_path / "m.tc", [m.launch("lack_memory", [], [])]))()


def test_a_branch_decides_the_size_of_the_result(tmp_path):
    m, width = Handmade(), sym.size("u0", 2, 4)
    x, flag, y = m.input("x", (4,)), m.temporary((), "bool"), m.output("y", (width,), capacity=4)
    test = m.launch("first_below", [x, flag], [0])
    then = (m.launch("copy_bytes", [x, y], [8]), SetSize(width, 2))
    otherwise = (m.launch("add_floats", [x, x, y], [4]), SetSize(width, 4))
    model = load(m.build(tmp_path / "m.tc", [test, Branch(flag, then, otherwise)]))
    assert model(floats(-1, 2, 3, 4)).tolist() == [-1, 2]
    assert model(torch.tensor([1.0, 2, 3, 4])).tolist() == [2, 4, 6, 8]
    with model.bench({"x": floats(1, 2, 3, 4)}) as bench:
        assert list(bench.profile()) == ["first_below:1", "add_floats:3"]


def test_a_loop_runs_until_its_test_fails(tmp_path):
    m = Handmade()
    x, flag, y = m.input("x", (1,)), m.temporary((), "bool"), m.output("y", (1,))
    steps = [m.copy(x, y), Loop(flag, (m.launch("first_below", [y, flag], [100]),), (m.add(y, y, y),))]
    model = load(m.build(tmp_path / "m.tc", steps))
    assert [model(floats(start)).item() for start in (3, 200)] == [192, 200]
    with model.bench({"x": floats(3)}) as bench:
        for _ in range(2):
            counts = {key: time.count for key, time in bench.profile().items()}
            assert counts == {"copy_bytes:1": 1, "first_below:2": 7, "add_floats:3": 6}


def test_a_size_read_from_the_data_is_checked(tmp_path):
    m, n, kept = Handmade(), sym.size("n"), sym.size("u0", 0, 3)
    x, count, y = m.input("x", (n,)), m.temporary((), "int64"), m.output("y", (kept,), capacity=n)
    steps = [m.launch("keep_positive", [x, y, count], [n]), ReadSize(kept, count, "check")]
    model = load(m.build(tmp_path / "m.tc", [*steps, CheckSizes(1 - sym.eq(kept, 1), "not one", "check")]))
    for convert in (np.asarray, torch.from_numpy):
        assert model(convert(floats(1, -1, 2, -2))).tolist() == [1, 2]
        assert model(convert(floats(-1, -1, -2, -2))).shape == (0,)
    with pytest.raises(RunError, match=r"is 4, but must be from 0 to 3\n  at model.py:7"):
        model(floats(1, 1, 2, 2))
    with pytest.raises(RunError, match=r"not one \(here u0 = 1\)"):
        model(floats(1, -1))


def test_bench_starts_each_run_afresh_and_leaves_no_state(tmp_path):
    model = load(accumulator(tmp_path / "m.tc"))
    inputs = model.artifact.example_inputs()
    with model.bench(inputs) as bench:
        assert bench.time() > 0
        assert all(time.microseconds > 0 for time in bench.profile().values())
        assert list(bench.profile()) == [launch.key for launch in model.manifest.launches]
        assert bench.timing_method == "wall clock"
    assert model.run(inputs)["total"].tolist() == [12, 23, 34]
    with pytest.raises(RunError, match="closed"):
        bench.time()
