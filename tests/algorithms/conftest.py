import pytest

from tests.cuda.conftest import driver, fake_driver  # noqa: F401


@pytest.fixture(params=["cpu", "simulated", pytest.param("real", marks=pytest.mark.gpu)])
def target(request):
    """Build options for the CPU, a simulated GPU or a real one."""
    if request.param == "simulated":
        request.getfixturevalue("driver")
    return {"cpu": {}, "simulated": {"arch": "sm_90"}, "real": {"device": "cuda"}}[request.param]
