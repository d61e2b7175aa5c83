"""The wrapper's text, as the real tlparse reads it."""

import re

from tests.runtime.handmade import Handmade
from tests.trace.test_tlparse import line_maps
from toolchain.artifact.reader import Artifact
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.plan import Branch, Failure, Loop
from toolchain.runtime.fallback import TensorRef, encode_call


def test_every_launch_is_found_on_its_own_line(tmp_path):
    m, n = Handmade(), sym.size("n")
    x, flag, y = m.input("add_floats", (n,)), m.temporary((), "bool"), m.output("y", (n,))
    misleading = Failure("AOTInductorModel::run_impl( add_floats:2\nadd_floats", "check", False)
    steps = [
        m.launch("require_below", [x], [n, 1], failures=(misleading,)),
        *(m.add(x, x, y) for _ in range(10)),
        Branch(flag, (m.callback(encode_call("aten.neg.default", [TensorRef(0)], {}), [x], [y]),), (m.copy(x, y),)),
        Loop(flag, (m.launch("first_below", [y, flag], [0]),), (Branch(flag, (m.add(y, y, y),), ()),)),
    ]
    with Artifact(m.build(tmp_path / "m.tc", steps)) as artifact:
        lines = artifact.wrapper_source().splitlines()
    calls = (re.search(r"!(?:launch|call_back)\(run, (\d+),", line) for line in lines)
    expected = {number: [int(call[1])] for number, call in enumerate(calls, 1) if call}  # node h is on line h
    assert list(expected.values()) == [[handle] for handle in range(1, 16)]
    assert line_maps(tmp_path / "m.trace" / "trace.log", tmp_path / "out")["cppCodeToPost"] == expected
