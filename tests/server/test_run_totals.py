"""The hit rate and the metrics count each run once, on the day that it began."""

import json
import re
from contextlib import closing

import pytest

from keyrun.ci import run_totals
from keyrun.db.server import Database
from keyrun.db.upgrade import upgrade
from keyrun.model.times import DAY_S
from keyrun.store.courses import Among
from tests.support.site import held


def test_a_run_counts_once_while_it_is_under_way_and_however_it_ends(single, tmp_path):
    starlark = f"""
        task(name = "same", run = "true")
        task(name = "t", run = "if grep -q wait x; then {held(tmp_path)}; fi; ! grep -q bad x", inputs = ["x"])
        check("all", tasks = tasks(), post_merge = True)
        check("pr", tasks = tasks())
    """
    project = single.project(tmp_path, starlark, {"x": ""}).watch()

    def counted():
        text = single.http.get(f"{single.url}/metrics", headers={"Authorization": f"Bearer {single.owner}"}).text
        statuses = dict(re.findall(rf'keyrun_runs{{repo="{project.name}",status="(\w+)"}} (\d+)', text))
        days = project.api("GET", "/hit-rate", days=2)["days"]
        return statuses, *(sum(day[name] for day in days) for name in ("runs", "hit", "ran"))

    project.verdict()
    project.verdict(project.push("failing", {"x": "bad"}))
    assert counted() == ({"PASSED": "1", "FAILED": "1"}, 2, 1, 3)
    commit = project.push("waiting", {"x": "wait"}, start="main")
    project.gate()
    run = project.reaches(commit, "RUNNING")["run"]
    assert counted() == ({"PASSED": "1", "FAILED": "1", "RUNNING": "1"}, 3, 2, 3)
    for _ in range(2):
        project.json("runs", "cancel", run)
        assert counted() == ({"PASSED": "1", "FAILED": "1", "CANCELED": "1"}, 3, 2, 3)


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_an_upgrade_adds_up_the_runs_that_are_there(kind, request, tmp_path):
    url = f"sqlite:///{tmp_path}/records.db" if kind == "sqlite" else request.getfixturevalue(kind).new_database()
    counts, midnight = {"tasks": 7, "hit": 4, "joined": 2, "ran": 1}, 20_000 * DAY_S
    runs = [
        ("app", "PASSED", -0.001, counts),
        ("app", "PASSED", 0, counts),
        ("app", "PASSED", DAY_S - 0.001, counts),
        ("app", "PASSED", 5, dict.fromkeys(counts, 0)),
        ("app", "CANCELED", 5, None),
        ("app", "HELD", 5, counts),
        ("app", "QUEUED", 5, None),
        ("other", "FAILED", 5, counts),
        ("other", "RUNNING", 5, counts),
    ]
    with closing(Database(url)) as db:
        upgrade(db, "11")
        db.executemany(
            """INSERT INTO runs (id, repository, status, started_at, counts, checkout, session, tree, targets)
               VALUES (?, ?, ?, ?, ?, '', '', '', '[]')""",
            [(f"r-{n}", *run[:2], midnight + run[2], run[3] and json.dumps(run[3])) for n, run in enumerate(runs)],
        )
        upgrade(db)
        query = "SELECT repository, status, count(*) FROM runs GROUP BY 1, 2"
        assert sorted(run_totals.by_status(db)) == sorted(db.execute(query))
        that_day = [(20_000, 0, 0, 0, 0), (20_000, 1, 4, 2, 1), (20_000, 2, 8, 4, 2)]
        assert sorted(run_totals.by_day(db, Among("repository", "app"), midnight)) == that_day
        assert min(run_totals.by_day(db, Among("repository", "app"), midnight - DAY_S)) == (19_999, 1, 4, 2, 1)
