"""Factorisations and solvers, on one block and on several."""

import pytest
import torch
from torch import linalg
from torch.export import Dim

import toolchain
from tests.support import check, compiled
from toolchain.compiler.codegen.triton import backend


def positive_definite(*shape):
    a = torch.randn(*shape, shape[-1]).double()
    return a @ a.mT / shape[-1] + torch.eye(shape[-1])


@pytest.mark.parametrize("count", [1, 7, 70])
def test_cholesky_reads_one_triangle(target, count):
    def solve(a, b):
        factor = linalg.cholesky(a)
        return factor, torch.cholesky_solve(b, factor)

    a = positive_definite(2, count)
    check(solve, a + torch.full_like(a, torch.nan).triu(1), torch.randn(2, count, 3).double(), **target)


@pytest.mark.parametrize("shape", [(2, 9, 9), (40, 5), (5, 40), (65, 65), (70, 33)], ids=str)
def test_lu_picks_eagers_pivots(target, shape):
    check(linalg.lu_factor, torch.randn(shape).double(), **target)


def test_a_panel_too_tall_for_registers(target, monkeypatch):
    monkeypatch.setattr(backend, "TALLEST_PANEL", 16)
    check(linalg.lu_factor, torch.randn(35, 33).double(), **target)


def test_solvers_at_dynamic_sizes(target):
    def solve(a, b):
        return linalg.solve(a, b), linalg.solve_triangular(a, b, upper=True), linalg.cholesky(a)

    def inputs(count):
        return positive_definite(count), torch.randn(count, 2).double()

    n = Dim("n", min=2, max=100)
    check(solve, *inputs(5), more=[inputs(30), inputs(33), inputs(64)], dynamic=[{0: n, 1: n}, {0: n}], **target)


def test_a_failure_in_a_later_block_is_reported(target):
    a = positive_definite(50)
    a[41, 41] = -1
    check(lambda a: linalg.cholesky_ex(a).info, a, **target)
    with pytest.raises(toolchain.RunError, match="not positive-definite"):
        compiled(linalg.cholesky, a, **target)(a)
