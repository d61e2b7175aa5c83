"""Installs tc as its users do, away from the checkout. No index is asked: dependencies come from this environment."""

import json
import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import torch
from packaging.requirements import Requirement

from samples.mlp import model
from tests.support import ROOT

PIP = [sys.executable, "-m", "pip", "--quiet", "--no-cache-dir", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation"]


def run(*command, cwd, status=0, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH" and name[:4] != "GIT_"}
    done = subprocess.run(command, cwd=cwd, env=inherited | environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)) for path in found}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "toolchain", folder / "toolchain")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=tc", "-c", "user.email=tc@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-verify", "--message", "Everything"]):
        run(*git, *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", *OFFLINE, clone, cwd=folder)
    return next(folder.glob("toolchain-*-py3-none-any.whl"))


def environment_with(wheel, folder):
    """A new virtual environment that holds the wheel alone. Returns its site-packages."""
    venv.create(folder, symlinks=True)
    run(*PIP, "--python", folder / "bin" / "python", "install", *OFFLINE, "--no-compile", wheel, cwd=folder)
    return next(folder.glob("lib/python*/site-packages"))


def lend(site, names):
    """Links these distributions, and what they require, from this environment into another."""
    for distribution in map(metadata.distribution, names):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
        needs = map(Requirement, distribution.requires or ())
        lend(site, [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})])


@pytest.fixture(scope="module")
def built(wheel, tmp_path_factory):
    """The folder in which the wheel, with every dependency, has built a sample."""
    folder = tmp_path_factory.mktemp("full")
    site = environment_with(wheel, folder / "env")
    (site / "rest.pth").write_text(str(metadata.distribution("torch").locate_file("")))
    shutil.copy(ROOT / "samples" / "mlp.py", folder)
    run(folder / "env/bin/tc", "build", "mlp.py", cwd=folder)
    assert str(site) in run(folder / "env/bin/python", "-c", "import toolchain; print(toolchain)", cwd=folder).stdout
    return folder


def test_the_wheel_holds_every_file(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    packaged = {name.removeprefix("toolchain/") for name in names if name.startswith("toolchain/")}
    assert packaged == files_in(ROOT / "toolchain")
    assert {".cpp", ".h", ".html", ".typed"} < {Path(name).suffix for name in packaged}
    assert any(name.endswith("/LICENSE") for name in names)


def test_an_install_from_git_builds_the_same_bytes(clone, built, tmp_path):
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", tmp_path, f"git+{clone.as_uri()}", cwd=built)
    assert files_in(tmp_path / "toolchain") == files_in(ROOT / "toolchain")
    run(tmp_path / "bin" / "tc", "build", "mlp.py", "-o", tmp_path / "m.tc", cwd=built, PYTHONPATH=str(tmp_path))
    assert (tmp_path / "m.tc").read_bytes() == (built / "model.tc").read_bytes()


def test_the_light_install_of_the_readme_serves_and_inspects(wheel, built, tmp_path):
    light = re.search(r"pip install --no-deps .*\npip install ([\w -]+)", (ROOT / "README.md").read_text())[1].split()
    lend(environment_with(wheel, tmp_path / "env"), light)
    shutil.copy(built / "model.tc", tmp_path)

    def there(program, *arguments, **more):  # with no compiler either
        return run(tmp_path / "env" / "bin" / program, *arguments, cwd=tmp_path, PATH="", **more)

    assert "No module named 'torch'" in there("python", "-c", "import torch", status=1).stderr
    key = json.loads(there("tc", "inspect", "--json").stdout)["launches"][0]["key"]
    assert "self.first(x)" in there("tc", "provenance", key).stdout
    assert key in there("tc", "run", "--profile", "--runs", "2").stdout
    for arguments in (["check"], ["diff", "model.tc", "model.tc"], ["trace"], ["report"], ["doctor"], ["cache"]):
        there("tc", *arguments)
    assert key in (tmp_path / "report.html").read_text()
    assert "pip install torch" in there("tc", "build", built / "mlp.py", status=1).stderr

    x = np.random.default_rng(0).standard_normal((32, 784), np.float32)
    np.save(tmp_path / "x.npy", x)
    there("python", "-c", "import numpy, toolchain; numpy.save('y', toolchain.load('model.tc')(numpy.load('x.npy')))")
    with torch.no_grad():
        np.testing.assert_allclose(np.load(tmp_path / "y.npy"), model()[0](torch.from_numpy(x)), atol=1e-5)


def test_torch_compile_finds_the_back_end_by_name(built):
    script = """if True:
        import mlp, torch
        module, (x,) = mlp.model()
        with torch.inference_mode():
            torch.testing.assert_close(torch.compile(module, backend="tc", options={"output": "graphs"})(x), module(x))
    """
    run(built / "env/bin/python", "-c", script, cwd=built)
    assert len(list(built.glob("graphs/mlp-forward-*.tc"))) == 1
