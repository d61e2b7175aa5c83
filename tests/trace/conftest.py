import runpy
from pathlib import Path

import pytest

import toolchain
from toolchain.artifact.reader import Artifact

SAMPLES = Path(__file__).parents[2] / "samples"


@pytest.fixture(scope="session")
def traced(tmp_path_factory):
    """Builds a model, and gives the artifact's path and its provenance record."""

    def build(program, **options):
        path = toolchain.build(program, output=tmp_path_factory.mktemp("traced") / "m.tc", **options)
        with Artifact(path) as artifact:
            return path, artifact.provenance()

    return build


@pytest.fixture(scope="session")
def sample(traced):
    built = {}

    def get(name):
        if name not in built:
            built[name] = traced(runpy.run_path(str(SAMPLES / f"{name}.py"))["model"]())
        return built[name]

    return get
