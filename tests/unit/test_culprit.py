import pytest

from benchmarks.culprit import search, simulate
from keyrun.diagnose.culprit import Record


def test_the_search_is_right_where_bisection_is_not():
    found = simulate(1000, seed=1, history=0)
    assert found["keyrun"][0] >= 0.99 > 0.9 > found["bisection"][0]
    assert found["keyrun"][1] <= 7


@pytest.mark.parametrize("changes", [1, 2, 9])
def test_every_place_of_a_break_is_found(changes):
    for culprit in range(changes + 2):
        assert search(changes, Record(), lambda state, culprit=culprit: state < culprit) == culprit


def test_a_flakier_task_needs_more_failures():
    def runs(record):
        asked = []
        search(1, record, lambda state: asked.append(state) or state < 1)
        return len(asked)

    assert runs(Record(50, 0)) < runs(Record(50, 10)) < runs(Record(50, 25))
