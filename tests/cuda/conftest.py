from dataclasses import replace

import pytest

from tests.cuda.fake_driver import FakeDriver, sources_as_cubins
from tests.cuda.launchers import Interpreted, OnGpu
from toolchain.compiler.codegen.triton import backend
from toolchain.compiler.codegen.triton.compile import variants
from toolchain.compiler.codegen.triton.scheduling.gpu import find_gpu


@pytest.fixture(scope="session", params=[Interpreted, pytest.param(OnGpu, marks=pytest.mark.gpu)])
def launcher(request):
    return request.param()


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    return FakeDriver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def driver(fake_driver, monkeypatch):
    """Builds for sm_90 make models that run on the fake driver."""
    monkeypatch.setenv("TC_CUDA_DRIVER", str(fake_driver.path))
    monkeypatch.setattr(variants, "compile_cubins", sources_as_cubins)
    # Few multiprocessors mean few, large tiles, which the interpreter gets through much sooner.
    monkeypatch.setattr(backend, "find_gpu", lambda arch: replace(find_gpu(arch), processors=8))
    fake_driver.reset()
    yield fake_driver
    if fake_driver.faults:
        raise fake_driver.faults[0]


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """Build options for a GPU, simulated or real. Either way, the tests pass it tensors on the host."""
    if request.param == "real":
        return {"device": "cuda"}
    request.getfixturevalue("driver")
    return {"arch": "sm_90"}
