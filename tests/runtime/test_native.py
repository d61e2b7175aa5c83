"""The compiler driver, its cache, and the wrapper's spelling of sizes."""

import itertools

import numpy as np
import pytest

from tests.runtime.handmade import Handmade
from toolchain.compiler.codegen.build import cache, native
from toolchain.compiler.codegen.host.c_syntax import c_symbol
from toolchain.compiler.ir import sym
from toolchain.errors import BuildError, InternalError
from toolchain.runtime.model import load


def test_objects_are_cached_by_source_headers_and_flags(tmp_path):
    (tmp_path / "outer.h").write_text('#include "inner.h"\n')
    (tmp_path / "inner.h").write_text("int one = 1;\n")
    job = native.Job('#include "outer.h"\n', (), [tmp_path])
    seen = []
    first, same, optimised = native.compile_objects([job, job, job._replace(flags=["-O1"])], lambda *a: seen.append(a))
    assert first == same != optimised and seen[-1] == ("Compiling", 2, 2)
    made = first.stat().st_ino
    assert native.compile_object(*job).stat().st_ino == made
    first.write_bytes(b"")
    assert native.compile_object(*job).stat().st_size > 0
    (tmp_path / "inner.h").write_text("int one = 2;\n")
    assert native.compile_object(*job) != first


def test_failures_say_whose_they_are(tmp_path, monkeypatch):
    monkeypatch.setenv("TC_CACHE_DIR", str(tmp_path / "cache"))
    with pytest.raises(InternalError, match="undeclared_name"):
        native.compile_object("int x = undeclared_name;")
    assert [path.suffix for path in cache.cache_folder().rglob("*.*")] == [".cpp"]
    (tmp_path / "file").touch()
    monkeypatch.setenv("TC_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(BuildError, match="Set TC_CACHE_DIR"):
        native.compile_object("int x;")
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BuildError, match="CXX names 'no-such-compiler'"):
        native.compile_object("int x;")


def test_c_and_python_agree_on_size_formulas(tmp_path):
    m, a, b = Handmade(), sym.size("int"), sym.size("größe b", 1)
    formulas = [(a - 7) // b + 7, (a - 7) % b, sym.minimum(a, b), 3 * sym.lt(a, b) + sym.eq(a % 2, 1), (a * b + 1) // 4]
    m.input("a", (a,))
    m.input("b", (b,))
    for k, formula in enumerate(formulas):
        m.output(f"y{k}", (formula,), capacity=formula)
    model = load(m.build(tmp_path / "m.tc", []))
    for i, j in itertools.product(range(10), range(1, 6)):
        got = [len(y) for y in model(np.zeros(i, np.float32), np.zeros(j, np.float32))]
        assert got == [sym.substitute(formula, {"int": i, "größe b": j}) for formula in formulas]


def test_symbols_never_share_an_identifier():
    names = ["a.b", "a_b", "a__b", "a_2e_b", "a b"]
    assert len({c_symbol(name) for name in names}) == len(names)
