"""The critical path, the timeline and the drawn graph."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keyrun.console.drawing import HEIGHT, WIDTH, draw
from keyrun.console.layering import in_columns, stack
from keyrun.plan.course import Course, Made


def ran(leased, started, took, signed, status="PASSED"):
    return Made(status, "ran", leased, started, took, signed)


def test_edges_that_need_not_cross_do_not():
    columns, ways = in_columns([(0, 1), (0, 2), (1, 4), (2, 3), (0, 5), (3, 5)])
    heights = stack(columns, ways.values(), lambda stop: 10)
    assert [len(column) for column in columns] == [1, 3, 3, 1]
    assert (heights[1] < heights[2]) == (heights[4] < heights[3]) and heights[1] == heights[4]


def edges_of(nodes, edges):
    return {(nodes[a].task or nodes[a].kind, nodes[b].task): critical for a, b, critical in edges}


GRAPH = {"lib": [], "gen": ["lib"], "same": ["gen"], "slow": [], "app": ["same", "lib"], "test": ["app", "gen", "slow"]}
MISSES = {
    "gen": ran(103, 104, 4, 109),
    "slow": ran(102, 102, 10, 112),
    "app": ran(111, 111, 3, 114),
    "test": ran(115, 116, 2, 119, "FAILED"),
}


def test_the_critical_path_is_what_was_waited_for_and_passes_through_a_hit():
    course = Course(GRAPH, MISSES, 100, 102)
    assert course.critical_path == ["gen", "app", "test"], "and not the longest task"
    phases = course.phases([("fetching", 0.5), ("planning", 2)], ("concluding", 20))
    spent = {"fetching": 0.5, "planning": 1.5, "waiting": 4, "preparing": 2, "running": 9, "signing": 2}
    assert dict(phases) == spent | {"concluding": 1}
    assert [span.task for span in course.spans(3)] == ["gen", "app", "test"]
    nodes, edges = course.collapsed({"lib", "same"}, 10)
    assert nodes[0][:3] == ("hits", None, 2)
    expected = {("hits", "gen"): False, ("gen", "app"): True, ("app", "test"): True, ("slow", "test"): False}
    assert edges_of(nodes, edges) == expected


@pytest.mark.parametrize("by_its_clock", [-3600, 3600])
def test_a_worker_with_a_wrong_clock_stays_inside_its_lease(by_its_clock):
    (span,) = Course({"a": []}, {"a": ran(11, 12 + by_its_clock, 2, 15)}, 10, 10).spans(1)
    assert 1 == span.leased_s <= span.started_s == span.ended_s - 2 <= span.signed_s - 2 == 3


def test_a_joined_execution_counts_only_from_when_this_run_could_use_it():
    course = Course({"a": []}, {"a": Made("PASSED", "joined", 0, 0, 105, 105)}, 100, 101)
    assert dict(course.phases([("planning", 1)], ("concluding", 5))) == {"planning": 1, "running": 4}
    assert course.spans(1)[0].duration_s == 105


@settings(max_examples=60, deadline=None, database=None, derandomize=True)
@given(st.randoms(use_true_random=False), st.integers(1, 60), st.sampled_from([0.02, 0.1, 0.5]))
def test_any_graph_is_drawn_whole_from_left_to_right_with_no_overlap(random, size, density):
    graph = {f"t{n}": [f"t{m}" for m in range(n) if random.random() < density] for n in range(size)}
    hits = {name for name in graph if random.random() < 0.3}
    misses = {name: ran(at := random.randrange(50), at, 3, at + 4) for name in graph if name not in hits}
    course = Course(graph, misses, 0, 0)
    nodes, edges = course.collapsed(hits, 30)
    assert sum(node.tasks for node in nodes) == size
    assert sum(phase.seconds for phase in course.phases([], ("concluding", 60))) == 60
    drawing = draw(nodes, edges)
    left = {box.node: box.x for box in drawing.boxes}
    assert all(left[nodes[source]] + WIDTH < left[nodes[target]] for source, target, _ in edges)
    assert all(0 <= box.x <= drawing.width - WIDTH and 0 <= box.y <= drawing.height - HEIGHT for box in drawing.boxes)
    for one, other in itertools.combinations(drawing.boxes, 2):
        assert abs(one.x - other.x) >= WIDTH or abs(one.y - other.y) >= HEIGHT
    shown = [name for name in course.critical_path if any(node.task == name for node in nodes)]
    assert {pair for pair, is_critical in edges_of(nodes, edges).items() if is_critical} <= set(
        itertools.pairwise(shown)
    )
