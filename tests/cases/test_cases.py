"""The cases in this folder, built and run on each device. `casekit.py` runs them from a shell too."""

import importlib
import sys
from pathlib import Path
from unittest import mock

import pytest

with mock.patch.object(sys, "path", [str(Path(__file__).parent), *sys.path]):
    casekit, *_ = map(importlib.import_module, ("casekit", "core", "reported", "found", "rewrites", "deployed"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", casekit.CASES)
def test_case(name, device):
    _, error = casekit.run(casekit.CASES[name], "tc", device)
    if error is not None:
        raise error
