import zipfile
from pathlib import Path

import toolchain
from tests.functions import nets
from tests.runtime.test_c_interface import compile_c, output_of


def test_functions_instances_state_and_weights_are_clean_under_the_sanitizers(tmp_path, monkeypatch):
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    monkeypatch.setenv("TC_CXXFLAGS", " ".join(flags))
    functions = nets.model()
    functions["look"] = (lambda x: x + 1, functions["add"][1])  # the sanitizers take long to compile a convolution
    with zipfile.ZipFile(toolchain.build(functions, tmp_path / "m.tc", replaceable=True, arch="generic")) as archive:
        archive.extractall(tmp_path)
    program = compile_c(Path(__file__).with_name("functions_check.c"), tmp_path, *flags)
    assert output_of(program, tmp_path / "weights.bin") == ""
