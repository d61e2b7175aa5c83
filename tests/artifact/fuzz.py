"""`python -m tests.artifact.fuzz FIRST LAST`: gives tc's readers damaged files, one for each seed.

A reader may accept the file or raise one of tc's own errors. Anything else is a fault.
"""

import json
import random
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
import torch
from click.testing import CliRunner

import toolchain
from samples.transformer import Layer
from tests.artifact.edits import contents, rewrite
from toolchain.artifact.reader import Artifact
from toolchain.artifact.tensor_files.formats import write_tensors
from toolchain.cli.main import main
from toolchain.errors import InternalError, ToolchainError
from toolchain.runtime.input_files import read_inputs

ODD_VALUES = (None, True, 0, -1, 1, 7, 2**62, -(2**63), 0.5, 1e308, "", "x", "../x", "n*", "1//0", [], [[]], {}, [-1])


def changed_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        near = rng.randrange(min(len(data), rng.choice([128, 2000, len(data)])) or 1)  # headers lie at both ends
        at, count = rng.choice([near, max(len(data) - 1 - near, 0)]), rng.choice([1, 1, 2, 4, 8])
        new = rng.choice([rng.randbytes(count), b"\xff" * count, bytes(count), b"9" * count])
        data[at : rng.choices([at + count, at, None], [10, 1, 1])[0]] = new
    return bytes(data)


def changed_value(value, rng):
    """One part, at any depth, is dropped, repeated or replaced."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.08:
        return rng.choice(ODD_VALUES)
    keys = list(value) if isinstance(value, dict) else range(len(value))
    key, value, how = rng.choice(keys), value.copy(), rng.random()
    if how < 0.08:
        del value[key]
    else:
        value[key] = value[rng.choice(keys)] if how < 0.16 else changed_value(value[key], rng)
    return value


def changed_json(text, rng):
    return json.dumps(changed_value(json.loads(text), rng)).encode()


def tc(*arguments):
    """A command without the program's handling of errors, so that each is seen for what it is."""
    command = main.get_command(None, arguments[0])
    return CliRunner().invoke(command, list(map(str, arguments[1:])), catch_exceptions=False).stdout


class Corpus:
    def __init__(self, folder):
        self.folder, self.good, self.path = folder, folder / "good.tc", folder / "changed.tc"
        x, batch = torch.randn(2, 3, 8), ({0: torch.export.Dim("n", max=9)},)
        toolchain.build((Layer(8, 2).eval(), (x,)), self.good, dynamic_shapes=batch)
        self.files = contents(self.good)
        with Artifact(self.good) as artifact:
            self.manifest, self.inputs = artifact.manifest, artifact.example_inputs()
        self.profile = tc("run", self.good, "--profile", "--runs", 1, "--json")
        write_tensors(folder / "x.safetensors", self.inputs)
        np.savez(folder / "x.npz", **self.inputs)
        np.savez_compressed(folder / "x.small.npz", **self.inputs)
        np.save(folder / "x.npy", x.numpy())
        torch.save({"x": x}, folder / "x.pt")
        (folder / "x.json").write_text(json.dumps({"x": x.tolist()}))
        self.input_files = {path.name: path.read_bytes() for path in sorted(folder.glob("x.*"))}

    def zip(self, rng):
        self.path.write_bytes(changed_bytes(self.good.read_bytes(), rng))
        return [self._run, lambda: tc("check", self.path)]

    def member(self, rng):
        """The checksums fit, so only the reader's own checks stand between the member and the commands."""
        name = rng.choice(["manifest.json", "provenance.json", "buffers.json"])
        rewrite(self.path, self.files | {name: changed_json(self.files[name], rng)})
        commands = [
            *(["inspect"], ["inspect", "--json"], ["check"], ["diff", self.good], ["provenance", "1"]),
            *(["provenance", "up", "--json"], ["report", "-o", self.folder / "report.html"], ["trace"]),
        ]
        return [self._run, *(lambda words=words: tc(*words, self.path) for words in rng.sample(commands, 3))]

    def inputs_file(self, rng):
        name, data = rng.choice(list(self.input_files.items()))
        if name == "x.safetensors" and rng.random() < 0.5:
            end = 8 + int.from_bytes(data[:8], "little")
            header = changed_json(data[8:end], rng)
            data = len(header).to_bytes(8, "little") + header + data[end:]
        else:
            data = changed_json(data, rng) if name == "x.json" and rng.random() < 0.7 else changed_bytes(data, rng)
        self.path.write_bytes(data)
        return [lambda: read_inputs(self.path, self.manifest)]

    def saved_profile(self, rng):
        self.path.write_bytes(changed_json(self.profile, rng))
        return [lambda: tc("report", self.good, "--profile", self.path, "-o", self.folder / "report.html")]

    def _run(self):
        with toolchain.load(self.path, 1) as model:
            model.run(model.artifact.example_inputs() or self.inputs)
            model(*self.inputs.values())


def fuzz(folder, seeds):
    """How many readings were accepted and refused, and the faults by where they were raised."""
    corpus, accepted, refused, faults = Corpus(folder), 0, 0, {}
    for seed in seeds:
        rng = random.Random(seed)
        kind = rng.choices([corpus.zip, corpus.member, corpus.inputs_file, corpus.saved_profile], [3, 3, 5, 1])[0]
        for reading in kind(rng):
            try:
                reading()
                accepted += 1
            except Exception as error:
                if isinstance(error, ToolchainError) and not isinstance(error, InternalError):
                    refused += 1
                    continue
                frame = [f for f in traceback.extract_tb(error.__traceback__) if "/toolchain/" in f.filename][-1]
                faults.setdefault(f"{frame.filename}:{frame.lineno}", f"seed {seed}, {kind.__name__}: {error!r}")
    return accepted, refused, faults


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        accepted, refused, faults = fuzz(Path(scratch), range(int(sys.argv[1]), int(sys.argv[2]) + 1))
    print(*(f"{place}: {fault}" for place, fault in faults.items()), sep="\n")
    print(f"{accepted} accepted, {refused} refused, {len(faults)} faults")
    sys.exit(bool(faults))
