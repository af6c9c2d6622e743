"""Whatever goes wrong, no job is left stuck and no runner is leaked."""

import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.github_schemas import Refusal
from tests.support.github_site import install_app
from tests.support.pools import SETTINGS, GitHubPool, light_release
from tests.support.repo import wait_until
from tests.support.site import Site

pytestmark = pytest.mark.pools


def test_lost_doubled_and_reordered_webhooks_give_each_job_one_runner(tmp_path, hub, cleanup):
    site = cleanup.enter_context(Site(tmp_path, **SETTINGS | {"pools": {"poll": "1h"}}))
    pool = cleanup.enter_context(closing(GitHubPool(site, hub)))
    assert "workflow_job" in next(iter(hub.repositories[pool.slug].hooks.values()))["events"]
    wait_until(lambda: pool.shown["sources"][0]["synced_at"])
    host, doubled, reordered, gone = pool.hand_host(cpus=64), pool.queue(), pool.queue(), pool.queue()
    hub.give_up(gone, "cancelled")
    for queued, action in ((doubled, "queued"), (reordered, "completed"), (gone, "queued"), (doubled, "queued")):
        pool.announce(queued, action)
    first, second = host.start(), host.start()
    for order, queued in ((second, doubled), (first, reordered)):
        assert host.take(order, queued)["decision"] == "admitted"
        pool.announce(queued, "queued")
        host.finish(order, queued)
        pool.announce(queued, "queued")

    # Neither that this one was queued is heard, nor that the next was canceled.
    lost, canceled = pool.queue(), pool.queue()
    pool.announce(canceled)
    order = host.start()
    hub.give_up(canceled, "cancelled")
    site.servers[0].stop()
    with site.records() as db:  # in place of waiting for an hour
        db.execute("DELETE FROM wakes WHERE kind = 'pool_poll'")
    site.servers[0].start().ready()
    pool.of(canceled, verdict="canceled")
    assert host.take(order, lost)["decision"] == "admitted"
    host.finish(order, lost)
    assert host.claim() is None
    assert sorted(job["verdict"] for job in pool.jobs()) == ["canceled", "passed", "passed", "passed"]
    assert len(hub.registrations) == 3
    wait_until(pool.has_no_runners)


def test_a_rate_limit_is_waited_out_and_named(pool, hub):
    host, queued = pool.hand_host(), pool.queue()
    order = wait_until(lambda: host.claim(1))
    hub.rate_limit = {"retry-after": "1"}
    assert host.ask(order, "registration", 424)["error"]["code"] == "forge_rate_limited"
    host.end(order, "stopped")
    pool.of(queued, status="queued", saying="GitHub cannot be asked")
    assert "rate limit" in pool.shown["sources"][0]["error"] and host.claim() is None
    hub.rate_limit = None
    order = host.start()
    hub.rate_limit = {"retry-after": "1"}
    hub.hand_to(queued, order["name"])
    assert host.ask(order, "admission", 424, hint="")["error"]["code"] == "forge_rate_limited"
    hub.rate_limit = None
    wait_until(lambda: pool.site.request("GET", f"/pools/{pool.name}").json()["sources"][0]["error"] is None)
    assert host.ask(order, "admission", hint="")["decision"] == "admitted"
    host.finish(order, queued)
    assert pool.of(queued, verdict="passed") and not pool.shown["incidents"]
    wait_until(pool.has_no_runners)


def test_killing_the_server_loses_no_job_and_leaks_no_runner(tmp_path, hub, cleanup, postgres, minio):
    """On PostgreSQL, with an App, a real host and real sandboxes."""
    site = Site(tmp_path, database=postgres.new_database(), minio=minio, **SETTINGS)
    site.servers, site.tiers = site.servers[:1], ()
    server = cleanup.enter_context(site).servers[0]
    install_app(site, hub)
    pool = cleanup.enter_context(closing(GitHubPool(site, hub, has_app=True)))
    pool.host(cpus=8)
    running = pool.queue(f"until curl -sf {hub.runners_url}/twirp/gate; do sleep 0.1; done", name="running")
    pool.of(running, status="running")

    def die_while_registering(path):
        if path.endswith("/generate-jitconfig"):
            hub.before_call = lambda _: None
            server.stop()

    hub.before_call = die_while_registering
    orphaned = pool.queue("true", name="orphaned")
    wait_until(lambda: len(hub.registrations) == 2)
    hub.is_gate_open = True
    wait_until(lambda: running.result)
    late = pool.queue("true", name="late")
    hub.repositories[pool.slug].actions.add_runner("keyrun-box0-1-0123abcd", "of-another-server")
    server.start().ready()
    for queued in (running, orphaned, late):
        pool.of(queued, verdict="passed")
    assert len(pool.jobs()) == 3 and not pool.actions.reruns and not pool.shown["incidents"]
    wait_until(lambda: [each["name"] for each in pool.actions.runners] == ["keyrun-box0-1-0123abcd"])
    wait_until(lambda: not pool.shown["hosts"][0]["runners"])
    (spent,) = (each for each in site.api("GET", "/budgets")["budgets"] if each["period"] == "total")
    assert spent["spent_usd"] == pytest.approx(sum(job["usd"] for job in pool.jobs()))
    assert (
        pool.site.http.get(f"{site.url}/metrics", headers={"Authorization": f"Bearer {site.owner}"}).text.count(
            "keyrun_pool_hosts{"
        )
        == 1
    )

    site.api("PUT", "/budgets", body={"kind": "agent", "name": "*", "period": "day", "usd": 0})
    held = pool.pull(label="keyrun-4c-agent")
    check = wait_until(lambda: hub.check_runs(pool.slug, held.run.commit).get("keyrun/pools"))
    assert (check["status"], check["output"]["title"]) == ("queued", "Held: agent budget")
    assert pool.shown["lanes"][3]["held"] == 1 and site.api("GET", f"/pools/{pool.name}/load")["arrivals"]


class Alerts(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.heard.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.send_response(500 if len(self.server.heard) == 1 else 204)
        self.end_headers()

    def log_message(self, *_):
        pass


def test_a_hung_runner_is_replaced_its_job_is_retried_once_and_a_repeat_is_an_incident(tmp_path, hub, cleanup):
    alerts = cleanup.enter_context(HTTPServer(("127.0.0.1", 0), Alerts))
    alerts.heard = []
    threading.Thread(target=alerts.serve_forever, args=(0.05,), daemon=True).start()
    cleanup.callback(alerts.shutdown)
    site = cleanup.enter_context(Site(tmp_path, **SETTINGS | {"pools": {"poll": "300ms", "hung_after": "5s"}}))
    pool = cleanup.enter_context(closing(GitHubPool(site, hub, alert_url=f"http://127.0.0.1:{alerts.server_port}/x")))
    deaf = cleanup.enter_context(closing(GitHubPool(site, hub)))
    hand, unheard = deaf.hand_host(), deaf.queue()
    never_listening = hand.start()

    pool.host()
    hanging = pool.queue("HANG")
    for attempt in (1, 2):
        job = pool.job(verdict="machine", number=attempt - 1)
        assert job["why"] == "its runner was silent for 5s"
        assert bool(pool.shown["incidents"]) == (attempt == 2)
        hub.give_up(hub.attempts(hanging)[-1])
    wait_until(lambda: len(alerts.heard) == 2)
    assert alerts.heard[1]["url"].endswith(job["job"]) and pool.name in alerts.heard[1]["text"]
    wait_until(pool.has_no_runners)
    assert [job["rerun"] for job in pool.jobs()] == ["started", None] and len(pool.actions.reruns) == 1
    site.api("POST", f"/pool-incidents/{pool.shown['incidents'][0]['incident']}/resolve")
    assert not pool.shown["incidents"]

    wait_until(lambda: never_listening["runner"] in hand.beat["stop"])
    hand.end(never_listening, "stopped")
    hand.run(unheard)
    assert "its runner was replaced: it did not take a job within 5s" in [
        e["text"] for e in deaf.of(unheard, verdict="passed")["events"]
    ]
    wait_until(deaf.has_no_runners)


def test_the_job_of_a_host_that_falls_silent_is_run_again_unless_somebody_cancels_it(pool, hub):
    host, lost, canceled = pool.hand_host(cpus=8), pool.queue(branch="a"), pool.queue(branch="b")
    for queued in (lost, canceled):
        host.take(host.start(), queued)
    host.stop()
    assert pool.of(lost, verdict="machine")["why"].endswith("fell silent")
    pool.of(canceled, verdict="machine")
    hub.give_up(lost), hub.give_up(canceled, "cancelled")
    wait_until(lambda: pool.actions.reruns)
    pool.hand_host().run(hub.attempts(lost)[-1])
    assert [job["verdict"] for job in pool.jobs()] in (
        ["machine", "canceled", "passed"],
        ["canceled", "machine", "passed"],
    )
    assert sorted(host.heartbeat()["stop"]) == sorted(host.held), "when it is back, it is to stop what it still has"
    wait_until(lambda: not pool.actions.runners)


def test_a_runner_that_cannot_start_opens_an_incident_and_a_new_release_mends_it(new_pool, hub):
    pool = new_pool(env=["RUNNER_IS=broken"])
    host, queued = pool.host(), pool.queue('echo "version $(cat /workspace/version)"')
    (incident,) = wait_until(lambda: pool.shown["incidents"], 0.1)
    assert "this version is deprecated" in incident["message"]
    pool.of(queued, status="queued", saying="after a pause")
    hub.release = light_release("2")
    pool.set(env=["no_proxy=127.0.0.1"])
    pool.site.api("POST", f"/pool-incidents/{incident['incident']}/resolve")
    pool.of(queued, verdict="passed")
    assert queued.said == ["version 2"]

    draining = pool.queue(f"until curl -sf {hub.runners_url}/twirp/gate; do sleep 0.1; done")
    pool.of(draining, status="running")
    host.process.terminate()
    wait_until(lambda: pool.shown["hosts"][0]["state"] == "draining")
    hub.is_gate_open = True
    assert host.process.wait(60) == 0 and pool.of(draining)["verdict"] == "passed"
    wait_until(pool.has_no_runners)


@pytest.mark.parametrize("dies", [True, False])
def test_a_job_that_its_runner_did_not_pick_up_gets_another(pool, hub, dies):
    host, queued = pool.hand_host(cpus=8), pool.queue()
    order, waiting = host.start(), dict(vars(queued.job))
    hub.hand_to(queued, order["name"])
    with pool.site.records() as db:
        wait_until(lambda: db.value("SELECT has_taken FROM pool_runners WHERE id = ?", order["runner"]), 0.1)
    if dies:
        host.end(order, "failed", "it died")
        pool.of(queued, verdict="machine")
    with hub._lock:  # as GitHub does after a minute
        vars(queued.job).update(waiting)
        queued.runner = None
    assert host.run(queued)["decision"] == "admitted"
    assert pool.of(queued, verdict="passed")["rerun"] is None and not pool.actions.reruns
    assert dies or order["runner"] in host.heartbeat()["stop"]


def test_a_run_that_cannot_be_read_holds_no_other_up(pool, hub):
    def refuse(path):
        if "/pulls/" in path:
            raise Refusal(403, "Resource not accessible")

    hub.before_call = refuse
    with hub._lock:
        unread, other = pool.pull(), pool.queue()
    assert pool.hand_host().run(other)["decision"] == "admitted"
    wait_until(lambda: f"run {unread.run.id} gets no runner" in (pool.shown["sources"][0]["error"] or ""))


def test_a_removed_repositorys_jobs_end_and_it_is_served_again_when_it_is_back(pool, hub):
    host, old = pool.hand_host(), pool.queue()
    order = host.start()
    pool.site.api("DELETE", "/repos", repo=pool.name)
    wait_until(lambda: order["runner"] in host.beat["stop"])
    host.end(order, "stopped")
    assert f"{pool.name} is not served" in pool.shown["notes"][0]
    hub.give_up(old, "cancelled")
    about = {"name": pool.name, "url": f"{hub.url}/{pool.slug}.git", "forge": "github", "pools_only": True}
    pool.site.api("POST", "/repos", body=about | {"token": hub.token})
    host.run(new := pool.queue())
    assert pool.of(old)["why"] == "its repository was removed" and pool.of(new, verdict="passed")
    wait_until(pool.has_no_runners)


def test_a_job_is_not_charged_for_the_time_until_its_end_is_heard(pool):
    host, queued = pool.hand_host(), pool.queue()
    host.take(order := host.start(), queued)
    with pool.site.records() as db:
        db.execute("UPDATE pool_jobs SET started_at = started_at - 28800 WHERE repository = ?", (pool.name,))
    host.finish(order, queued, ran_s=299)
    assert pool.of(queued, verdict="passed")["vcpu_seconds"] == 4 * 300


def test_a_dead_runner_is_to_blame_though_its_jobs_failure_is_seen_first(pool, hub):
    host, queued = pool.hand_host(), pool.queue()
    host.take(order := host.start(), queued)
    hub.complete(queued, "failed")
    with pool.site.records() as db:
        wait_until(lambda: db.value("SELECT conclusion FROM pool_jobs WHERE repository = ?", pool.name), 0.1)
    host.end(order, exit_code=137)
    assert pool.jobs()[0]["verdict"] == "machine"
