"""Costs against figures worked out from docs/costs.md and GitHub's price list, never from the code."""

import pytest

from tests.support.github_actions import DAY, HOUR, Job, ago, failed
from tests.support.insights import SLUG

STANDARD = {"ubuntu-slim": 0.2, "ubuntu-latest": 0.6, "ubuntu-24.04-arm": 0.5, "windows-2025": 1.0, "macos-15": 6.2}
X64 = {f"ubuntu-{n}-cores": usd for n, usd in {4: 1.2, 8: 2.2, 16: 4.2, 32: 8.2, 64: 16.2, 96: 25.2}.items()}
ARM = {f"ubuntu-arm-{n}-cores": usd for n, usd in {2: 0.5, 4: 0.8, 8: 1.4, 16: 2.6, 32: 5.0, 64: 9.8}.items()}
LARGER = X64 | ARM | {"ubuntu-gpu": 5.2}  # dollars for 100 minutes
ATTIC = {"name": "attic", "runners": ["box-*"], "idle_watts": 50, "loaded_watts": 250, "wear_per_hour": 0.1}


def hosted(minutes, label="ubuntu-latest"):
    return Job(label, seconds=60 * minutes, labels=(label,))


def larger(minutes, label="ubuntu-8-cores"):
    return Job(label, seconds=60 * minutes, labels=(label,), runner=f"{label}-1000000007", group="Default")


def own(seconds, runner="box-1", system="linux", name="build", **fields):
    return Job(name, seconds=seconds, runner=runner, labels=("self-hosted", system), **fields)


def row(found, fields, place="github-hosted", repo=SLUG):
    (one,) = (each for each in found["places"] if (each["repo"], each["place"]) == (repo, place))
    return pytest.approx([one[name] for name in fields.split()], abs=1e-6)


def totals(found):
    return pytest.approx([found["list_usd"], found["estimated_usd"]], abs=1e-6)


def test_each_job_is_rounded_up_to_a_whole_minute(user, repo):
    repo.run(*(Job(str(seconds), seconds=seconds, wait=300) for seconds in (0, 1, 58, 60, 61)))
    assert row(user.compare(), "minutes billed_minutes list_usd") == [3, 6, 0.036]  # 180 s; 1+1+1+1+2; × 0.006


@pytest.mark.parametrize(("label", "usd"), (STANDARD | LARGER).items())
def test_a_hundred_minutes_cost_the_listed_price_and_only_standard_ones_are_included(user, repo, label, usd):
    repo.run(hosted(100, label) if label in STANDARD else larger(100, label), at=ago(DAY))
    assert totals(user.compare()) == [usd, 0 if label in STANDARD else usd]


def test_a_public_repository_pays_only_for_larger_runners(user, repo):
    repo.private = False
    repo.run(*(hosted(1000, label) for label in (*STANDARD, "windows-11-arm")), larger(100), at=ago(DAY))
    assert row(user.compare(), "billed_minutes list_usd estimated_usd") == [6100, 2.2, 2.2]  # 100 × 0.022


def test_systems_use_up_the_included_minutes_by_their_price(user, repo):
    repo.run(hosted(1000), hosted(300, "windows-2025"), larger(50), at=ago(5 * DAY))
    assert totals(user.compare()) == [10.1, 1.1]  # 6 + 3 is under 2,000 × 0.006 = 12; 50 × 0.022
    repo.run(hosted(100, "macos-15"), at=ago(DAY))
    assert totals(user.compare()) == [16.3, 4.3]  # 6 + 3 + 6.2 - 12 + 1.1


def test_only_the_private_repositories_of_one_account_share_its_included_minutes(user, hub):
    for slug, jobs in {
        SLUG: [hosted(3000)],  # 18
        "octo/lib": [hosted(600, "windows-2025"), larger(100)],  # 6, and 2.2
        "octo/site": [hosted(5000)],
        "acme/app": [hosted(2500)],  # 15
    }.items():
        hub.with_actions(slug, organization=True, private=slug != "octo/site").run(*jobs, at=ago(5 * DAY))
    assert totals(user.compare("acme/app")) == [15, 3]  # 15 - 12
    assert totals(user.compare()) == [18, 6]  # 18 - 12, as octo/lib is not synced yet
    found = user.compare(is_all=True)
    assert totals(found) == [26.2, 14.2]  # 18 + 6 + 2.2, less 12
    assert row(found, "estimated_usd", repo="octo/lib") == [5.2]  # 6 - 12 × 6/24 + 2.2
    assert totals(user.compare()) == [18, 9]  # 18 - 12 × 18/24
    assert totals(user.compare("acme/app")) == [15, 3]


def test_each_plan_has_its_minutes_and_an_account_may_have_its_own_plan(user, repo):
    repo.run(hosted(5000, "macos-15"), at=ago(5 * DAY))  # 310
    for plan, usd in {"free": 298, "pro": 292, "team": 292, "enterprise": 10}.items():  # less 12, 18, 18, 300
        user.save(plan=plan, account_plans={"acme": "free"})
        assert totals(user.compare()) == [310, usd], plan
    user.save(plan="enterprise", account_plans={"octo": "team"})
    assert totals(user.compare()) == [310, 292]


def test_other_spans_get_included_minutes_in_proportion(user, repo):
    repo.run(hosted(1500), at=ago(5 * DAY))  # 9
    repo.run(hosted(3000), at=ago(20 * DAY))  # 18
    assert [totals(user.compare(days=days)) for days in (15, 30, 60)] == [[9, 3], [27, 15], [27, 3]]  # less 6, 12, 24


def test_every_attempt_is_billed_but_not_the_copies_in_a_partial_rerun(user, repo):
    run = repo.run(Job("build", seconds=600), failed(seconds=270)).attempt_with(failed(seconds=210))
    fields = "jobs minutes rerun_minutes billed_minutes list_usd"
    assert row(user.compare(), fields) == [3, 18, 3.5, 19, 0.114]  # 10 + 5 + 4 = 19, × 0.006
    run.attempt_with(Job("build", seconds=600), Job(seconds=90))
    assert row(user.compare(), fields) == [5, 29.5, 15, 31, 0.186]  # 19 + 10 + 2 = 31, × 0.006


def test_a_canceled_job_is_billed_and_one_that_no_runner_took_is_not(user, repo):
    untaken = {"runner": None, "labels": ("ubuntu-latest",)}
    repo.run(Job("a", "cancelled", seconds=250), Job("b", "cancelled", **untaken), Job("c", "skipped", **untaken))
    found = user.compare()
    assert row(found, "jobs billed_minutes list_usd") == [1, 5, 0.03]  # 5 × 0.006
    assert row(found, "jobs minutes", "never-picked-up") == [1, 0] and totals(found) == [0.03, 0]


def test_dependabots_updates_and_pages_builds_are_free_on_standard_runners(user, repo):
    repo.run(hosted(100), larger(10), event="dynamic", workflow="dynamic/dependabot/dependabot-updates")
    repo.run(hosted(40), event="dynamic", workflow="dynamic/pages/pages-build-deployment")
    repo.run(hosted(50), pull=1, branch="dependabot/pip/ruff")
    assert row(user.compare(), "billed_minutes list_usd estimated_usd") == [200, 0.52, 0.22]  # 10 × 0.022 + 50 × 0.006


def test_a_larger_runner_of_unknown_size_has_no_price_until_its_label_has_a_kind(user, repo):
    repo.run(larger(100, "beefy"))
    found = user.compare()
    assert row(found, "billed_minutes list_usd") == [100, 0] and "beefy" in str(found["missing"])
    user.save(labels={"beefy": "linux_16_core"})
    found = user.compare()
    assert totals(found) == [4.2, 4.2] and "beefy" not in str(found["missing"])  # 100 × 0.042
    user.save(labels={"beefy": "linux_16_core"}, prices={"linux_16_core": 0.05})
    assert totals(user.compare()) == [5, 5]


def test_an_own_machine_costs_idle_power_load_and_wear_in_its_currency(user, repo):
    repo.run(own(10 * HOUR), at=ago(DAY))
    found, fields = user.compare(), "kwh own_cost estimated_usd"
    assert row(found, fields, "box-1") == [11.55, 2.31, 2.31]  # 15 W × 720 h + 75 W × 10 h; × 0.20
    assert found["uses_examples"] and found["estimate"] and found["prices_read_on"]
    user.save(currency="EUR", usd_rate=1.1, kwh_price=0.3, idle_watts=25, loaded_watts=125, wear_per_hour=0.02)
    found = user.compare()
    assert row(found, fields, "box-1") == [19, 5.9, 6.49]  # 25 × 720 + 100 × 10; × 0.3 + 10 × 0.02; × 1.1
    assert not found["uses_examples"]
    assert row(user.compare(days=15), fields, "box-1") == [10, 3.2, 3.52]  # 25 × 360 + 100 × 10


def test_overlapping_jobs_load_a_machine_once_and_one_on_demand_never_idles(user, repo):
    repo.run(own(4 * HOUR), own(4 * HOUR, "box-2", name="docs", after=2 * HOUR), at=ago(DAY))  # busy for 6 h
    user.save(machines=[ATTIC])
    assert row(user.compare(), "minutes kwh own_cost", "attic") == [480, 37.2, 8.04]  # 50 × 720 + 200 × 6; 7.44 + 0.6
    user.save(machines=[ATTIC | {"is_always_on": False}])
    assert row(user.compare(), "kwh own_cost", "attic") == [1.5, 0.9]  # 250 × 6; 0.3 + 0.6


def test_repositories_share_a_machine_by_their_minutes_on_it(user, hub):
    hub.with_actions(SLUG, organization=True).run(own(6 * HOUR), at=ago(DAY))
    hub.with_actions("octo/lib", organization=True).run(own(2 * HOUR, "box-2", after=HOUR), at=ago(DAY))
    user.save(machines=[ATTIC])
    found = user.compare(is_all=True)  # busy for 6 h: 50 × 720 + 200 × 6 is 37.2 kWh; × 0.20 + 0.6 = 8.04
    assert row(found, "kwh own_cost", "attic", "octo/lib") == [9.3, 2.01]  # a quarter
    assert row(user.compare(), "kwh own_cost", "attic") == [27.9, 6.03]


def test_a_runner_with_no_job_costs_idle_power_only_if_it_is_online(user, repo):
    repo.add_runner("box-1", "linux")
    repo.add_runner("spare", "linux", status="offline")
    found = user.compare()
    assert row(found, "jobs kwh", "box-1") == [0, 10.8] and totals(found) == [0, 2.16]  # 15 × 720; × 0.20


def test_ten_one_job_runners_are_one_place_that_never_idles(user, repo):
    user.save(wear_per_hour=0.05)
    repo.run(*(own(HOUR, f"pod-{n}", name=str(n)) for n in range(9)))
    assert len(user.compare()["places"]) == 9
    repo.run(own(HOUR, "pod-9"))
    found = user.compare()
    (place,) = (each["place"] for each in found["places"] if each["place"].startswith("one-job runners ("))
    assert row(found, "jobs kwh own_cost", place) == [10, 0.9, 0.68]  # 90 × 10 h, though at once; 0.18 + 0.5


def test_on_github_own_jobs_would_be_slower_then_rounded_up_and_free_in_public(user, repo):
    repo.run(own(400), own(41, name="lint", after=500), own(400, "pc", "windows", "installer"))
    assert row(user.compare(), "on_github_usd", "box-1") == [0.072]  # 600 s and 61.5 s: 12 × 0.006
    assert row(user.compare(), "on_github_usd", "pc") == [0.1]  # 10 × 0.010
    user.save(hosted_slowdown=2)
    assert row(user.compare(), "on_github_usd", "box-1") == [0.096]  # 800 s and 82 s: 16 × 0.006
    repo.private = False
    assert row(user.compare(), "on_github_usd", "box-1") == [0]


def test_a_job_that_passed_three_times_in_each_place_uses_its_own_ratio(user, repo):
    for n, job in enumerate([own(100), own(200), own(300), Job("build", seconds=400), Job("build", seconds=500)], 1):
        repo.run(job, at=ago(n * DAY))
    repo.run(failed("build", seconds=5))
    assert row(user.compare(), "on_github_usd", "box-1") == [0.096]  # × 1.5: 3 + 5 + 8 minutes, × 0.006
    repo.run(Job("build", seconds=900))
    assert row(user.compare(), "on_github_usd", "box-1") == [0.18]  # × 600/200: 5 + 10 + 15 minutes


def test_the_days_add_up_to_the_totals(user, repo):
    user.save(currency="EUR", usd_rate=2)
    repo.run(hosted(2000), own(6 * HOUR), at=ago(30 * DAY - HOUR))
    repo.run(hosted(1000), larger(100), own(4 * HOUR), at=ago(3 * DAY))
    repo.run(larger(10), at=ago(700))
    found = user.compare()
    assert totals(found) == [20.42, 13.04]  # 18 + 110 × 0.022; less 12 is 8.42, + 11.55 kWh × 0.20 × 2 = 4.62
    sums = [sum(day[name] for day in found["by_day"]) for name in ("hosted_usd", "own_usd")]
    assert sums == pytest.approx([8.42, 4.62], abs=0.005)  # each day is rounded
