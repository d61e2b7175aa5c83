import pytest

from tests.compiler.fuzz import run_seed


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_matches_eager(seed):
    run_seed(seed)
