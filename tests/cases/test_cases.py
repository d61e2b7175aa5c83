"""The cases in this folder, built and run on each device. `casekit.py` runs them from a shell too."""

import importlib
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

with mock.patch.object(sys, "path", [str(Path(__file__).parent), *sys.path]):
    casekit, *_ = map(importlib.import_module, ("casekit", "core", "reported", "found", "rewrites", "deployed"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", casekit.CASES)
def test_case(name, device):
    make = casekit.CASES[name]
    if (
        name in ("branch_on_a_count_from_the_data", "greedy_suppression_keeps_at_most_ten")
        and torch.__version__ < "2.13"
    ):
        pytest.skip("this release of PyTorch cannot export it")
    _, error = casekit.run(make, "tc", device, eager_on_cpu=make.__module__ in ("rewrites", "deployed"))
    if error is not None:
        raise error
