"""A server whose clock is set back."""

import pytest

from tests.faults.clock import Clock
from tests.support.hand_worker import HandWorker
from tests.support.repo import wait_until
from tests.support.site import Site

pytestmark = pytest.mark.faults


def test_no_timer_and_no_lease_waits_for_the_hour_to_come_round_again(tmp_path):
    site = Site(tmp_path / "site", worker={"enabled": False}, lease="3s")
    clock = Clock(site.servers[0])
    with site:
        project = site.project(tmp_path, 'task(name = "a", run = "a")\ntask(name = "b", run = "b")')
        with clock.skewed(3600):
            project.watch()
            worker = HandWorker(site, "protected", project.name, cpus=2, memory=8 << 30)
            worker.claim()
            worker.post(f"/leases/{worker.claim()['lease']}/failure", why="", is_passing=True, lacks_blob=False)
        assert {worker.claim()["task"], worker.claim()["task"]} == {"a", "b"}
        pushed = project.push("work")
        wait_until(lambda: project.runs(pushed), 0.1)
