import os
import shutil
import tempfile

import pytest


def pytest_configure(config):
    """One empty build cache per run, which the workers inherit. TC_TEST_CACHE_DIR names one that outlives the run."""
    if hasattr(config, "workerinput"):
        return
    folder = os.environ.get("TC_TEST_CACHE_DIR")
    if not folder:
        folder = tempfile.mkdtemp(prefix="tc-test-cache-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["TC_CACHE_DIR"] = folder
    os.environ.pop("TC_ARTIFACT", None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
