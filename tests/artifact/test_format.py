"""The zip: what it holds, how it is written, and what happens when it is not what it should be."""

import os
import random
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.artifact.edits import contents, rewrite, rezip, with_manifest
from tests.runtime.handmade import accumulator, shifter
from toolchain.artifact import limits
from toolchain.artifact.reader import Artifact
from toolchain.artifact.writer import ArtifactWriter
from toolchain.errors import ArtifactError, BuildError, ToolchainError
from toolchain.runtime.model import load
from toolchain.trace.record.json_io import encode

ONES = np.ones(3, np.float32)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return accumulator(tmp_path_factory.mktemp("built") / "m.tc")


def test_it_is_a_plain_zip_with_aligned_weights(built):
    files = contents(built)
    assert set(files) == {
        *("manifest.json", "model.so", "tc_model.h", "weights.bin", "example_inputs.safetensors", "checksums.json"),
        *("buffers.json", "probe.so", "provenance.json", "sources/wrapper.cpp", "sources/add_floats.cpp"),
        *("sources/recipes.json.gz", "weights.json"),
    }
    with Artifact(built) as artifact:
        artifact.verify()
        weights = artifact.members["weights.bin"]
        assert weights.offset % 4096 == 0
        stored = np.frombuffer(built.read_bytes(), np.float32, weights.bytes // 4, weights.offset)
        assert stored.tolist() == [10, 20, 30, *[0] * 61, 1, 2, 3]
        assert {name: array.shape for name, array in artifact.example_inputs().items()} == {"x": (3,), "y": (5,)}
        assert artifact.kernel_source("add_floats") == "// add_floats"
        assert [launch.modules for launch in artifact.manifest.launches] == [("hidden",)] * 3
        assert artifact.provenance().launch(2).key == "add_floats:2"
        assert encode(artifact.manifest) == files["manifest.json"]


def test_equal_builds_give_equal_bytes(built, tmp_path):
    assert accumulator(tmp_path / "again.tc").read_bytes() == built.read_bytes()


def test_level_0_keeps_the_model_private(built, tmp_path):
    private = accumulator(tmp_path / "m.tc", provenance=0)
    for secret in (b"model.py", b"secret()", b"hidden", b"// add_floats", b"Provenance debug handles"):
        assert secret in built.read_bytes() and secret not in private.read_bytes()
    assert "secret()" in (tmp_path / "m.trace" / "trace.log").read_text()
    with Artifact(private.rename(tmp_path / "alone.tc")) as artifact:
        assert artifact.wrapper_source() is None and artifact.kernel_source("add_floats") is None
        with pytest.raises(ArtifactError, match="provenance level 0"):
            artifact.provenance()


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "m.tc"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), ArtifactWriter(path) as writer:
        writer.add("a", b"new")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"
    for unwritable in (tmp_path, path / "m.tc"):
        with pytest.raises(BuildError, match="cannot write"):
            shifter(unwritable, torch.ones(1))


def test_offsets_beyond_the_old_zip_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    assert load(accumulator(tmp_path / "m.tc"))(ONES, ONES)[0].tolist() == [12, 23, 34]


def test_damage_anywhere_is_an_artifact_error_or_harmless(built, tmp_path):
    data, path, rng = built.read_bytes(), tmp_path / "m.tc", random.Random(0)
    with Artifact(built) as artifact:
        starts = [member.offset for member in artifact.members.values()]
    places = [
        *range(60),
        *starts,
        *(start - rng.randrange(1, 50) for start in starts),
        *range(len(data) - 700, len(data)),
    ]
    refused = set()
    for place in places:
        path.write_bytes(data[:place] + bytes([data[place] ^ rng.randrange(1, 256)]) + data[place + 1 :])
        try:
            with load(path, threads=1) as model:
                assert model(ONES, ONES)[0].tolist() == [12, 23, 34]
                model.artifact.verify()
        except ArtifactError:
            refused.add(place)
    assert refused >= set(starts)
    for length in (4, 100, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:length])
        with pytest.raises(ArtifactError, match="is damaged"):
            load(path)


def test_other_files_are_named_for_what_they_are(built, tmp_path):
    def written(name, data):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    files = contents(built)
    cases = {
        "No such file": tmp_path / "absent",
        "Is a directory": tmp_path,
        "it is empty": written("empty", b""),
        "not a zip file": written("text", b"hello"),
        "git lfs pull": written("pointer", b"version https://git-lfs.github.com/spec/v1\n"),
        "tc build": rezip(tmp_path / "m.pt2", {"m/archive_format": b"pt2"}),
        "zip -0": rezip(tmp_path / "deflated", files, zipfile.ZIP_DEFLATED),
        "model.so is not the one": rezip(tmp_path / "swapped", files | {"model.so": b"other"}),
        "lacks weights.bin": rezip(tmp_path / "short", {k: v for k, v in files.items() if k != "weights.bin"}),
        "cannot load the library": rewrite(tmp_path / "junk", files | {"model.so": b"junk"}),
        "manifest lacks the field": rewrite(tmp_path / "bare", files | {"manifest.json": b'{"format_version": 1}'}),
        "format version 2.*upgrade tc": with_manifest(built, tmp_path / "newer", format_version=2, inputs=None),
        "built for riscv64": with_manifest(built, tmp_path / "foreign", machine="riscv64"),
    }
    for message, path in cases.items():
        with pytest.raises(ArtifactError, match=message):
            load(path)


@pytest.mark.parametrize("name", ["../x", "/x", "a/../../x", "a\\..\\x", "C:x", "a\x1b[2J"])
def test_a_member_name_cannot_escape_a_folder(built, tmp_path, name):
    with pytest.raises(ArtifactError, match="could escape"):
        Artifact(rezip(tmp_path / "member.tc", contents(built) | {name: b""}))
    kernel = {"name": name, "language": "cpp", "source": None, "details": {}}
    with pytest.raises(ArtifactError, match="could escape"):
        Artifact(with_manifest(built, tmp_path / "kernel.tc", kernels=[kernel]))


def test_links_repeats_and_pipes_are_refused(built, tmp_path):
    link = zipfile.ZipInfo("link")
    link.external_attr = 0o120777 << 16
    for message, entry in {"symbolic link": link, "model.so twice": zipfile.ZipInfo("model.so")}.items():
        with pytest.raises(ArtifactError, match=message), warnings.catch_warnings(action="ignore"):
            Artifact(rezip(tmp_path / "m.tc", contents(built) | {entry: b"elsewhere"}))
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ArtifactError, match="not a regular file"):
        Artifact(tmp_path / "pipe")


def nested(depth):
    return {"kind": "list", "items": [nested(depth - 1)]} if depth else {"kind": "tensor", "index": 0}


def test_keys_may_be_of_a_subclass_but_must_be_utf8(tmp_path):
    def keyed(key):
        return shifter(tmp_path / "m.tc", torch.ones(1), result={"kind": "dict", "keys": [key], "items": [nested(0)]})

    for key in (np.str_("a"), type("Id", (int,), {})(3), np.float64(1.5)):
        with Artifact(keyed(key)) as artifact:
            assert artifact.manifest.result["keys"] == [key]
    with pytest.raises(ToolchainError, match="not UTF-8"):
        keyed("\udcff")


def test_the_limits(built, tmp_path):
    path, files = tmp_path / "m.tc", contents(built)
    assert repr(load(with_manifest(built, path, result=nested(32)))(ONES, ONES)).startswith("[" * 32 + "array")
    with pytest.raises(ArtifactError, match="nested deeper than the limit of 32"):
        Artifact(with_manifest(built, path, result=nested(limits.NESTING + 1)))
    with pytest.raises(BuildError, match="nested deeper than 32"):
        shifter(path, torch.ones(1), result=nested(limits.NESTING + 1))
    with pytest.raises(ArtifactError, match="manifest is malformed"):
        Artifact(rewrite(path, files | {"manifest.json": b"[" * 100_000}))
    with pytest.raises(ArtifactError, match=r"manifest.json has \d+ bytes, and the limit is 32 MiB"):
        Artifact(rewrite(path, files | {"manifest.json": files["manifest.json"] + b" " * limits.MANIFEST_BYTES}))
    with pytest.raises(ArtifactError, match=r"table of contents has \d+ bytes, and the limit is 8 MiB"):
        Artifact(rezip(path, files | {f"{k:060000}": b"" for k in range(150)}))


def test_a_flipped_weight_is_found_unless_the_check_is_off(built, tmp_path):
    data = bytearray(built.read_bytes())
    with Artifact(built) as artifact:
        data[artifact.members["weights.bin"].offset + 3] ^= 0x80
    (tmp_path / "m.tc").write_bytes(data)
    with pytest.raises(ArtifactError, match=r"weights.bin does not match its checksum"):
        load(tmp_path / "m.tc")
    assert load(tmp_path / "m.tc", verify=False)(ONES, ONES)[0].tolist() == [-8, 23, 34]


def test_unknown_fields_and_unaligned_weights_are_fine(built, tmp_path):
    path = with_manifest(built, tmp_path / "m.tc", added_later={"a": 1})
    assert load(path)(ONES, ONES)[0].tolist() == [12, 23, 34]


def test_a_stored_artifact_of_format_1_opens_and_runs():
    """Never rebuild this file: every later release must open it as it is."""
    path = Path(__file__).parent / "format1.tc"
    with Artifact(path) as artifact:
        artifact.verify()
        assert artifact.manifest.format_version == 1
        assert artifact.provenance().line(artifact.provenance().launch(3)).line == 103
        inputs = artifact.example_inputs()
    if artifact.manifest.machine != os.uname().machine:
        pytest.skip("the stored library is for another processor")
    with load(path, threads=2) as model:
        assert model.run(inputs)["total"].tolist() == [12, 23, 34]
        assert [y.tolist() for y in model(ONES, y=ONES)] == [[13, 24, 35], [2, 2, 2]]
        with model.bench(inputs) as bench:
            assert list(bench.profile()) == ["add_floats:1", "add_floats:2", "add_floats:3"]
