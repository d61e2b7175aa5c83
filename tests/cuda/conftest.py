import pytest

from tests.cuda.launchers import Interpreted, OnGpu


@pytest.fixture(scope="session", params=[Interpreted, pytest.param(OnGpu, marks=pytest.mark.gpu)])
def launcher(request):
    return request.param()
