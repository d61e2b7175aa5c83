"""The model's lines in cubins, and the table of their instructions."""

import importlib.util
import re
import subprocess
from typing import NamedTuple

import pytest
import torch
import triton

import toolchain
from toolchain.artifact import members
from toolchain.artifact.addresses import SHARED
from toolchain.artifact.instructions import decode_instructions
from toolchain.artifact.reader import Artifact
from toolchain.compiler.codegen.build import cache
from toolchain.compiler.codegen.build.elf import Elf
from toolchain.compiler.codegen.triton.compile import cubins
from toolchain.errors import ArtifactError

MODEL = """import torch


class Net(torch.nn.Module):
    def forward(self, x):
        y = x.exp()
        y = y.double().lgamma().float()
        return y.amax(1)
"""
EXP, LGAMMA, AMAX = 6, 7, 8


class Instruction(NamedTuple):
    offset: int
    text: str
    place: tuple | None


def build(folder, text=MODEL, arch="sm_90", **options):
    folder.mkdir(exist_ok=True)
    (folder / "net.py").write_text(text)
    spec = importlib.util.spec_from_file_location("net", folder / "net.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return toolchain.build((module.Net(), (torch.ones(256, 512),)), folder / "m.tc", arch=arch, **options)


def only_cubin(path):
    """The cubin's table and its bytes."""
    with Artifact(path) as artifact:
        (kernel,) = decode_instructions(artifact.read(members.INSTRUCTIONS)).kernels
        (table,) = kernel.cubins
        return table, artifact.read(members.LIBRARY)[slice(*table.image)]


def machine_code(path):
    table, image = only_cubin(path)
    return image[slice(*table.code)]


def disassemble(path):
    path.with_suffix(".cubin").write_bytes(only_cubin(path)[1])
    command = [triton.knobs.nvidia.nvdisasm.path, "-g", "-c", path.with_suffix(".cubin")]
    found, place = [], None
    for row in subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines():
        if line := re.search(r'## File "(.*)", line (\d+)', row):
            place = line[1], int(line[2])
        elif instruction := re.search(r"/\*([0-9a-f]+)\*/\s+(.*);", row):
            found.append(Instruction(int(instruction[1], 16), instruction[2], place))
    return found


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build(tmp_path_factory.mktemp("lines"))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
def test_instructions_lead_to_the_models_lines(tmp_path, arch):
    path = build(tmp_path, arch=arch)
    code, (table, image) = disassemble(path), only_cubin(path)
    with Artifact(path) as artifact:
        statements = artifact.provenance().launches[0].statements

    def found(pattern):
        chosen = [one for one in code if re.search(pattern, one.text)]
        return {one.place[1] for one in chosen}, {statements[table.owner(one.offset)].op for one in chosen}

    assert {one.place[0] for one in code} == {str(tmp_path / "net.py")}
    assert found(r"MUFU\.EX2") == ({EXP}, {"exp"})  # from libdevice
    assert found(r"DFMA") == ({LGAMMA}, {"lgamma"})  # most are in subroutines
    assert found(r"SHFL|CREDUX") == ({AMAX}, {"reduce max"})  # from Triton's library and the prelude
    assert found(r"LDG\.E\.(64|128) ")[1] == {"load"} and found(r"STG")[1] == {"store"}  # inline assembly
    assert [statements[k].op for k in table.loads + table.stores] == ["load", "store"]
    assert table.owner(0) == SHARED and len(Elf(image).functions()) > 1


def test_lines_change_no_instruction(built, tmp_path, monkeypatch):
    made, environment, key, cached = [], cubins._environment, cubins._tools_key(), cubins._cached
    monkeypatch.setattr(cubins, "_environment", lambda folder: environment(folder) | {"TRITON_DISABLE_LINE_INFO": "1"})
    monkeypatch.setattr(cubins, "_tools_key", lambda: key + "without lines")
    monkeypatch.setattr(cubins, "_cached", lambda key: made.append(cached(key)) or made[-1])
    build(tmp_path)
    plain = Elf(made[0].path.read_bytes())
    assert not plain.read(".debug_line")
    assert [plain.read(name) for name in plain.numbers if name.startswith(".text.")] == [machine_code(built)]
    assert len(only_cubin(built)[1]) < 1.2 * made[0].path.stat().st_size


def test_shifted_lines_compile_nothing(built, tmp_path, monkeypatch):
    monkeypatch.setattr(cubins, "_run", lambda *_: pytest.fail("Triton's compiler ran"))
    shifted = build(tmp_path, "\n" * 300 + MODEL)
    assert [one.place[1] for one in disassemble(shifted)] == [one.place[1] + 300 for one in disassemble(built)]


def test_level_0_has_the_table_and_no_path(built, tmp_path):
    path = build(tmp_path, provenance=0)
    (table, image), (whole, _) = only_cubin(path), only_cubin(built)
    assert machine_code(path) == machine_code(built) and (table.starts, table.owners) == (whole.starts, whole.owners)
    assert not re.search(rb"\.py|/tmp", image) and {one.place for one in disassemble(path)} == {None}


def test_the_cubin_depends_on_no_folder(tmp_path, monkeypatch):
    first = only_cubin(build(tmp_path / "a", source_root=tmp_path / "a"))
    usual = cache.entry_path
    elsewhere = tmp_path / "cache"
    monkeypatch.setattr(
        cache, "entry_path", lambda kind, *name: elsewhere / "".join(name) if "cubins" in kind else usual(kind, *name)
    )
    path = build(tmp_path / "b", source_root=tmp_path / "b")
    assert only_cubin(path) == first and any(elsewhere.iterdir())
    assert b"net.py" in first[1] and not re.search(rb"kernel\.py|/tmp|triton/", first[1])


@pytest.mark.parametrize(
    "text",
    [
        b"[]",
        b'{"kernels": [], "version": 99}',
        b'{"kernels": [{"handles": [1], "cubins": [{"image": [0, 1], "code": [0, 1], "starts": [0], "owners": [], '
        b'"loads": [], "stores": [], "uses_library": false}]}], "version": 1}',
    ],
)
def test_a_damaged_or_newer_table_is_refused(text):
    with pytest.raises(ArtifactError, match="the instruction table"):
        decode_instructions(text)
