"""Whose turn it is, and what may start. The tests play the hosts, and choose which runner GitHub gives each job."""

import uuid

import pytest

from keyrun.model.units import GIB
from tests.support.github_actions import DAY, ago, sha
from tests.support.pools import SMALL
from tests.support.repo import wait_until

pytestmark = pytest.mark.pools

BOT = "copilot[bot]"


def budget(pool, name, usd, kind="agent"):
    pool.site.api("PUT", "/budgets", body={"kind": kind, "name": name, "period": "total", "usd": usd})


def new_agent():
    return f"a{uuid.uuid4().hex[:8]}[bot]"


def all_seen(pool, count):
    wait_until(lambda: len(pool.jobs()) == count, 0.1)


def test_a_job_gets_the_lane_and_the_cache_that_its_cause_has_earned_whatever_its_label(new_pool):
    pool = new_pool(agent_accounts=["robot"], agent_branches=["auto/*"])
    pool.site.api("PATCH", "/repos", repo=pool.name, body={"release": ["release/*"]})
    older, host = sha("main"), pool.hand_host()
    pool.actions.refs |= {"heads/main": [older, sha("newer")], "tags/v1": [older], "heads/release/1": [older]}
    cases = {
        ("main", "protected"): lambda: pool.queue(label="keyrun-4c-main", actor=BOT, commit=older),
        ("people", "protected"): lambda: pool.queue(),
        ("main", "fork"): lambda: pool.queue(label="keyrun-4c-main", event="schedule"),
        ("release", "release"): lambda: pool.queue(label="keyrun-4c-release", branch="v1", commit=older),
        # A branch that is named like a tag.
        ("people", "pull-request", 3): lambda: pool.queue(label="keyrun-4c-release", branch="v1"),
        ("release", "release", 2): lambda: pool.queue(label="keyrun-4c-release", branch="release/1", commit=older),
        ("main", "pull-request"): lambda: pool.queue(
            label="keyrun-4c-main", event="merge_group", branch="gh-readonly-queue/x"
        ),
        ("people", "pull-request"): lambda: pool.pull(label="keyrun-4c-main"),
        ("people", "pull-request", 2): lambda: pool.pull(label="KEYRUN-4c-release", branch="main"),
        ("people", "fork"): lambda: pool.queue(label="keyrun-4c-main", event="issue_comment"),
        # A tag that was named main, and has been deleted since.
        ("people", "fork", 2): lambda: pool.queue(label="keyrun-4c-main", commit=sha("elsewhere")),
        ("agents", "pull-request"): lambda: pool.pull(label="keyrun-4c-main", actor=BOT),
        ("agents", "pull-request", 2): lambda: pool.pull(actor="Robot"),
        ("agents", "pull-request", 3): lambda: pool.queue(branch="auto/x"),
        ("agents", "pull-request", 4): lambda: pool.pull(label="keyrun-4c-agent-alice"),
        ("agents", "release"): lambda: pool.queue(label="keyrun-4c-release", branch="v1", commit=older, actor=BOT),
    }
    for expected, make in cases.items():
        pool.announce(queued := make())
        admission = host.run(queued)
        assert (pool.of(queued)["lane"], admission["token_class"]) == expected[:2], expected


def test_a_trusted_pool_refuses_outsiders_and_an_untrusted_one_lets_them_write_nothing(new_pool):
    trusted, untrusted = new_pool(), new_pool(is_trusted=False)
    for pool, decision, token_class in ((trusted, "refused", None), (untrusted, "admitted", "fork")):
        host, forked = pool.hand_host(), pool.hub.pull_at(pool.slug, sha(1), fork=True)
        pool.actions.refs[f"heads/gh-readonly-queue/main/pr-{forked}-{sha(1)}"] = [sha(1)]
        for make in (
            lambda pool=pool: pool.pull(fork=True, branch="main", label="keyrun-4c-main"),
            lambda pool=pool: pool.pull(event="pull_request_target"),
            lambda pool=pool: pool.queue(event="merge_group", branch="gh-readonly-queue/main/behind-a-fork"),
            lambda pool=pool, own=forked: pool.queue(event="push", branch=f"gh-readonly-queue/main/pr-{own}-{sha(1)}"),
        ):
            admission = host.run(make())
            assert (admission["decision"], admission["token_class"]) == (decision, token_class)
            assert bool(admission["cache_token"]) == bool(token_class)
    assert host.run(untrusted.queue())["token_class"] == "fork", "main shares a kernel with strangers there"


def test_people_go_before_a_backlog_of_agents_who_keep_their_floor_and_their_cap(new_pool):
    pool = new_pool(lanes={"agents": {"floor": 4, "cap": 8}, "people": {"floor": 0}})
    for _ in range(4):
        pool.pull(actor=BOT, label="keyrun-4c-agent")
    pool.pull(), pool.pull()
    all_seen(pool, 6)
    assert {job["why"] for job in pool.jobs()} == {f"no host of the pool {pool.name} is online"}
    host = pool.hand_host(cpus=32)
    labels = [order["label"] for order in iter(host.claim, None)]
    assert labels == ["keyrun-4c-agent", "keyrun-4c", "keyrun-4c", "keyrun-4c-agent"]
    assert {job["why"] for job in pool.jobs(status="queued")} == {"the agents lane is at its cap of 8 vCPUs"}


def test_every_queued_job_says_why_it_waits(new_pool):
    gpu = {"name": "gpu", "cpus": 4, "memory": GIB, "gpus": 1}
    pool = new_pool(
        sizes=[SMALL, gpu, SMALL | {"name": "big", "cpus": 8}], lanes={"main": {"cap": 0}, "agents": {"cap": 4}}
    )
    host, reasons = pool.hand_host(), {}
    for label, why in {
        "keyrun-gpu": f"no host of the pool {pool.name} has 4 vCPUs, 1 GiB, 1 GPU: "
        "add a larger one, or see --size and --overcommit of `keyrun pool set`",
        "keyrun-64c": f"no pool offers keyrun-64c to {pool.name}",
        ("self-hosted", "keyrun-4c"): "it also asks for self-hosted; give it the one label keyrun-4c",
        "keyrun-4c-main": "the main lane is paused",
        "keyrun-big-agent": "it is larger than the agents lane's cap of 4 vCPUs",
        "keyrun-4c": "it waits for its turn in the people lane",
    }.items():
        reasons[str(pool.queue(label=label).run.id)] = why
    pool.queue(label="keyrun-laptop")  # a machine from `runner add`
    all_seen(pool, len(reasons))
    assert {job["run"]: job["why"] for job in pool.jobs()} == reasons
    host.condition |= {"isolation": None, "problem": "it is short of memory"}
    pool.job(label="keyrun-4c", saying="is not ready: it is short of memory")
    assert host.claim() is None


def test_a_runner_that_takes_another_lanes_job_is_charged_to_that_lane_and_the_first_job_gets_another(pool):
    host, agent = pool.hand_host(), new_agent()
    budget(pool, agent, 1)
    person = pool.pull()
    order = host.start()
    thief = pool.pull(actor=agent)  # so new that no poll need have seen it
    assert host.take(order, thief)["decision"] == "admitted"
    assert [lane["in_use"] for lane in pool.shown["lanes"]] == [0, 0, 0, 4]
    assert "its runner was given a job of the agents lane" in [
        e["text"] for e in pool.of(person, status="queued")["events"]
    ]
    host.finish(order, thief)
    host.run(person)
    job = pool.of(thief, verdict="passed")
    assert job["budgets"][0]["spent_usd"] == job["usd"] == pytest.approx(job["vcpu_seconds"] * 0.045 / 3600, abs=1e-9)
    assert job["vcpu_seconds"] >= 4 and pool.of(person, verdict="passed")
    assert "agents' jobs with keyrun-4c can take people's runners" in pool.shown["notes"][0]


def test_a_pull_request_that_names_main_cannot_take_mains_runner(pool):
    host, main = pool.hand_host(), pool.queue(label="keyrun-4c-main")
    order, cheat = host.start(), pool.pull(label="keyrun-4c-main")
    refused = host.take(order, cheat)
    assert (refused["decision"], refused["cache_token"]) == ("refused", None)
    host.finish(order, cheat, "failed")
    assert host.run(main)["token_class"] == "protected"
    assert (pool.of(cheat)["verdict"], pool.of(cheat)["rerun"]) == ("never_ran", None)


def test_what_a_job_says_of_itself_is_not_believed(pool):
    host, main = pool.hand_host(), pool.queue()
    order, fork = host.start(), pool.pull(fork=True)
    pool.hub.hand_to(fork, order["name"])
    assert host.ask(order, "admission", hint=str(main.run.id))["decision"] in ("unknown", "refused")
    assert wait_until(lambda: host.ask(order, "admission", hint=str(main.run.id))["decision"] == "refused")
    assert pool.of(main)["cache"] is None


def test_over_budget_a_job_is_held_and_marked_and_comes_back_after_it_has_expired_or_been_put_back(pool):
    host, agent, hub = pool.hand_host(), new_agent(), pool.hub
    budget(pool, agent, 0)
    waiting, thief = (pool.pull(actor=agent, label="keyrun-4c-agent", branch=f"b{n}") for n in range(2))
    expired, stale, canceled = (
        pool.pull(actor=agent, label="keyrun-4c-agent", branch=branch, at=ago(age))
        for branch, age in (("old", DAY), ("stale", DAY), ("canceled", 60))
    )

    def status(queued):
        return hub.statuses(pool.slug, queued.run.commit).get("keyrun/pools", {})

    for queued in (waiting, thief, expired, stale, canceled):
        wait_until(lambda queued=queued: status(queued).get("description") == "Held: agent budget")
    assert host.claim() is None
    as_agent = pool.site.token("agent", repositories=[pool.name])
    shown = pool.site.api("GET", f"/pool-jobs/{pool.of(waiting, status='held')['job']}", as_agent)
    assert shown["why"].startswith("Held: agent budget") and shown["budgets"][0]["left_usd"] == 0

    for queued in (expired, stale, canceled):
        hub.give_up(queued, "cancelled")
    pool.queue(label="ubuntu-latest", branch="stale", event="pull_request")
    other = pool.pull(actor=BOT, label="keyrun-4c-agent")
    put_back = host.take(order := host.start(), thief)
    assert put_back["decision"] == "refused" and put_back["why"].startswith("Held: agent budget")
    host.finish(order, thief, "failed")
    host.run(other)
    wait_until(lambda: len(pool.jobs(rerun="due", status="held")) == 3)
    wait_until(lambda: status(canceled)["state"] == "success")
    assert (pool.actions.reruns, status(expired)["state"]) == ([], "pending")

    budget(pool, agent, 5)
    wait_until(lambda: len(pool.actions.reruns) == 2)
    for queued in (expired, waiting, thief):
        assert host.run(hub.attempts(queued)[-1])["decision"] == "admitted"
        wait_until(lambda queued=queued: status(queued)["state"] == "success")
    assert [pool.of(each)["rerun"] for each in (stale, canceled)] == ["needless", None]


def test_a_budget_is_passed_only_by_what_is_already_running(pool):
    host, one = pool.hand_host(cpus=64), 4 * 600 * 0.045 / 3600
    budget(pool, pool.name, 2.5 * one, "project")
    for _ in range(4):
        pool.pull()
    all_seen(pool, 4)
    assert len(list(iter(host.claim, None))) == 2
    assert {job["why"].partition(".")[0] for job in pool.jobs(status="held")} == {"Held: project budget"}


def test_overcommit_and_overflow_give_more_room(new_pool):
    reserve = new_pool()
    pool = new_pool(overcommit=2, overflow=reserve.name, overflow_after_s=3600)
    own, other = pool.hand_host(), reserve.hand_host(cpus=16)
    for _ in range(2):
        pool.queue()
    all_seen(pool, 2)
    late = pool.queue(at=ago(7200))
    all_seen(pool, 3)
    assert [order["repository"] for order in iter(other.claim, None)] == [pool.name]
    assert pool.of(late, status="starting")["events"][-1]["text"] == f"it overflowed to the pool {reserve.name}"
    pool.queue()
    all_seen(pool, 4)
    assert len(list(iter(own.claim, None))) == 2
    assert pool.site.api("PATCH", f"/pools/{reserve.name}", status=409, body={"is_trusted": False})


def test_spares_are_learned_take_the_next_job_and_make_way(new_pool):
    pool = new_pool(spares=1, sizes=[SMALL, SMALL | {"name": "other"}])
    host = pool.hand_host()
    host.run(pool.queue())
    assert host.claim() is None, "one job is no pattern"
    host.run(pool.queue())
    spare = host.start()
    assert (spare["label"], pool.shown["hosts"][0]["spares"], host.claim()) == ("keyrun-4c", 1, None)
    third = pool.queue()
    assert host.take(spare, third)["decision"] == "admitted"
    host.finish(spare, third)

    spare, other = host.start(), pool.queue(label="keyrun-other")
    wait_until(lambda: host.claim() or spare["runner"] in host.heartbeat()["retire"], 0.1)
    assert not pool.actions.runners, "GitHub was asked first"
    host.end(spare, "stopped")
    assert host.run(other)["decision"] == "admitted"


def test_pools_and_keyed_ci_share_no_token_and_one_pools_host_sees_nothing_of_anothers(new_pool):
    pool, other = new_pool(), new_pool()
    host, stranger, site = pool.hand_host(), other.hand_host(), pool.site
    pool.queue()
    order = host.start()
    assert stranger.claim() is None
    stranger.ask(order, "admission", 404, hint="")
    site.api("POST", "/workers", pool.token, 403, {})
    site.api("POST", f"/pool-hosts/{host.id}/claim", site.token("worker", tier="protected"), 403, {"instance": "1"})
    clash = site.api("PATCH", f"/pools/{other.name}", status=409, body={"repositories": [pool.name]})
    assert "would both offer keyrun-4c" in clash["error"]["message"]
    limited = site.token("admin", repositories=[other.name])
    assert [each["name"] for each in site.api("GET", "/pools", limited)["pools"]] == [other.name]
    site.api("GET", f"/pool-jobs/{pool.job()['job']}", limited, 404)
    site.api("POST", "/tokens", limited, 403, {"role": "pool", "pool": other.name})


def test_naming_main_is_no_way_round_a_cap_even_where_spares_wait(new_pool):
    pool = new_pool(spares=1, lanes={"agents": {"cap": 4}})
    host = pool.hand_host(cpus=32)
    for _ in range(2):
        host.run(pool.queue(label="keyrun-4c-main"))
    first = pool.pull(actor=BOT, label="keyrun-4c-agent")
    orders = {order["label"]: order for order in (host.start(), host.start())}
    assert host.take(orders["keyrun-4c-agent"], first)["decision"] == "admitted"
    second = pool.pull(actor=BOT, label="keyrun-4c-main")
    assert "Held: lane at its cap" in host.take(orders["keyrun-4c-main"], second)["why"]
    host.finish(orders["keyrun-4c-main"], second, "failed")
    assert (pool.of(second)["status"], pool.shown["lanes"][3]["in_use"], pool.actions.reruns) == ("held", 4, [])
    host.finish(orders["keyrun-4c-agent"], first)
    wait_until(lambda: pool.actions.reruns)


def test_of_two_jobs_that_have_not_earned_their_label_either_may_take_the_others_runner(pool):
    host = pool.hand_host()
    pool.queue(label="keyrun-4c-main", event="workflow_run")
    order = host.start()
    assert host.take(order, pool.queue(label="keyrun-4c-main", event="workflow_run"))["decision"] == "admitted"


def test_neither_a_dear_held_job_nor_a_lower_lanes_backlog_holds_others_up(pool, hub):
    budget(pool, pool.name, 0.1, "project")
    host, main = pool.hand_host(), pool.queue(label="keyrun-4c-main")
    host.take(order := host.start(), main)
    dear, cheap, *_ = (pool.pull(actor=BOT, label="keyrun-4c-agent") for _ in range(6))
    all_seen(pool, 7)
    with pool.site.records() as db:
        db.execute(
            "UPDATE pool_jobs SET estimate = estimate * 100 WHERE repository = ? AND run = ?",
            (pool.name, str(dear.run.id)),
        )
    pool.of(dear, status="held")
    host.end(order, "hung", "it hung")
    hub.give_up(main)
    wait_until(lambda: pool.actions.reruns)
    host.run(hub.attempts(main)[-1])
    assert host.run(cheap)["decision"] == "admitted"


def test_only_admins_read_a_pools_variables(new_pool):
    pool = new_pool(env=["TOKEN=t0ps3cret"])
    shown = pool.site.api("GET", f"/pools/{pool.name}", pool.site.token("viewer"))
    assert "TOKEN=***" in shown["settings"]["env"] and "TOKEN=t0ps3cret" in pool.shown["settings"]["env"]
