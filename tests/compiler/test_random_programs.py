import pytest

from tests.compiler.fuzz import run_together
from tests.compiler.random_programs import random_index_map, random_program


@pytest.mark.parametrize("first", range(0, 12, 4))
def test_random_programs_match_eager(first):
    outcome = run_together(random_program, range(first, first + 4))
    assert outcome.failures == {} and outcome.resized > 0


def test_random_index_maps_match_eager():
    assert run_together(random_index_map, range(30)).failures == {}
