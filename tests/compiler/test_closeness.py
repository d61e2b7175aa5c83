import pytest
import torch

from toolchain.compiler.closeness import compare

NAN, INF = float("nan"), float("inf")


def test_one_wrong_element_among_many_is_found_per_element():
    want = torch.ones(100, 100)
    got = want.clone()
    got[3, 4] = 1.005
    assert compare(got, want, 1e-4).error == pytest.approx(5e-5, rel=1e-3)
    assert compare(got, want, 1e-4, per_element=True).error == pytest.approx(2.5e-3, rel=1e-3)


@pytest.mark.parametrize("per_element", [False, True])
@pytest.mark.parametrize(
    ("got", "want", "passed"),
    [
        ([NAN, INF, 1.0], [NAN, INF, 1.0], True),
        ([NAN, 1.0], [INF, 1.0], False),
        ([-INF], [INF], False),
        ([0.0, 0.0], [0.0, 0.0], True),
        ([0.0, 1.0], [0.0, 0.0], False),
        ([3e38, -3e38], [3e38, 3e38], False),
        ([1 + 1j], [1 + 1.00001j], True),
        ([1 + 1j], [1 - 1j], False),
        ([1, 2], [1, 3], False),
        ([1.0], [1], False),
        ([], [], True),
        (2.0, 2.0, True),
    ],
)
def test_special_values_and_dtypes(got, want, passed, per_element):
    assert compare(torch.tensor(got), torch.tensor(want), 1e-4, per_element=per_element).passed == passed
