"""DBOS is one to a process, so this runs in its own."""

import subprocess
import sys

from tests.support.repo import clean_env

BACKLOG = """
import queue

from keyrun.ci import durable
from keyrun.ci.home import Home
from keyrun.ci.hub import Hub
from tests.support.repo import wait_until

durable._POLL_S, done = 3600, queue.Queue()
with Hub(Home()) as hub:
    engine = durable.Durable(hub, {"recheck": durable.Chore("rechecks", lambda _, subject: done.put(subject))}, "s")
    engine.start()
    try:
        with hub.db.transaction():
            for subject in "abc":
                hub.wakes.wake("recheck", subject)
        print(*sorted(done.get(timeout=60) for _ in range(3)))
        hub.wakes.wake("recheck", "later", delay_s=5)
        print(wait_until(lambda: engine.look() or (done.qsize() and done.get()), pause_s=0.2))
    finally:
        engine.stop()
"""


def test_neither_a_full_queue_nor_a_timer_waits_for_a_poll(tmp_path):
    env = clean_env(tmp_path) | {"KEYRUN_HOME": str(tmp_path / "home")}
    done = subprocess.run([sys.executable, "-c", BACKLOG], env=env, capture_output=True, text=True)
    assert done.stdout == "a b c\nlater\n", done.stderr
