"""Where jobs run, and previews of a change, with no server."""

import anyio
import pytest

from keyrun.insights.placement import policy
from keyrun.insights.placement.values import Wanted
from keyrun.local.session import in_store
from keyrun.model.errors import KeyrunError
from keyrun.model.plain import plain
from tests.support.github_actions import DAY, HOUR, Job, ago
from tests.support.insights import SLUG, codes, login, only
from tests.support.mcp import called, on_stdio
from tests.support.placement import BOX, READS, READS_JSON, on_box, one_job, with_jobs, workflows
from tests.support.repo import Repo, clean_env

pytestmark = pytest.mark.machines


@pytest.fixture
def repo(hub):
    return with_jobs(hub, SLUG)


@pytest.fixture
def preview(user):
    def preview(*to, workflow=None, **rules):
        in_store(user, lambda store: policy.save(store.db, policy.checked(rules)))
        found = plain(user.direct.preview(SLUG, Wanted(to, not to, workflow)))
        assert {method for method, _, _ in user.hub.requests} == {"GET"}
        return found

    return preview


def outcomes(found):
    return {(job["name"], *job["occasions"]): job["outcome"] for job in found["jobs"]}


def job_named(found, name):
    (job,) = (job for job in found["jobs"] if job["name"] == name)
    return job


def refusal(found):
    return " ".join(f"{each['code']} {each['message']} {each['hint']}" for each in found["refusals"])


def test_show_says_what_each_job_asks_for_and_where_it_ran(user, repo):
    repo.organization, repo.organization_variables = True, {"LINUX_RUNNER": BOX, "OTHER": "secret"}
    repo.variables = {"RUNNER_DOCS": "ubuntu-slim"}
    repo.run(on_box(), pull=1)
    found = plain(user.direct.placements(SLUG))
    assert [tuple(each.values()) for each in found["variables"]] == [
        ("LINUX_RUNNER", BOX, "organization", 1),
        ("RUNNER_CI", None, None, 1),
        ("RUNNER_DOCS", "ubuntu-slim", "repository", 0),
    ]
    test, lint = job_named(found, "test"), job_named(found, "lint")
    assert (test["asks"], test["line"]) == ([{"labels": [BOX], "group": "", "side": "own"}], 5)
    assert test["ran_on"] == [{"place": "github-hosted", "jobs": 3}, {"place": "box", "jobs": 1}]
    assert (lint["asks"][0]["side"], "has the licence" in lint["reason"]) == ("github", True)
    assert [(each["status"], bool(each["last_job_at"])) for each in found["runners"]] == [("online", True)]


def test_without_the_permission_for_variables_show_says_so_and_a_preview_is_refused(user, repo, preview):
    repo.forbidden = {"variables"}
    found = plain(user.direct.placements(SLUG))
    assert "Variables (read)" in only(found["missing"], "variables_not_read")["message"]
    assert (found["variables"], job_named(found, "test")["asks"]) == ([], ())
    with pytest.raises(KeyrunError) as raised:
        preview(BOX)
    assert "Variables (read)" in raised.value.hint


def test_every_job_that_would_move_is_found_whatever_starts_it(repo, preview):
    repo.files = workflows(
        ci="""
        on: [push, pull_request]
        jobs:
          test:
            strategy: {matrix: {os: ["${{ vars.LINUX_RUNNER || 'ubuntu-latest' }}", windows-latest]}}
            runs-on: ${{ matrix.os }}
          split:
            runs-on: ${{ github.event_name == 'push' && vars.LINUX_RUNNER || 'ubuntu-latest' }}
          release:
            if: startsWith(github.ref, 'refs/tags/')
            uses: ./.github/workflows/shared.yml
            with: {runner: "${{ vars.LINUX_RUNNER || 'ubuntu-latest' }}"}
          only-hosted: {if: "!vars.LINUX_RUNNER && github.ref == 'refs/heads/main'", runs-on: ubuntu-latest}
        """,
        shared=one_job("${{ inputs.runner }}", "{workflow_call: {inputs: {runner: {type: string}}}}", "build"),
        nightly=one_job(READS, "{schedule: [{cron: '0 1 * * *'}]}", "nightly"),
        sorry=one_job(READS, name="sorry", **{"if": "failure()"}),
        manual=one_job("${{ inputs.on || vars.LINUX_RUNNER }}", "{workflow_dispatch: {inputs: {on: {}}}}", "manual"),
        far="on: release\njobs: {far: {uses: octo/tools/.github/workflows/x.yml@v1}}",
    )
    found = preview(BOX)
    every = "main", "pull_request", "dependabot", "other_push"
    assert outcomes(found) == {
        (f"test ({BOX})", *every): "moves",
        ("test (windows-latest)", *every): "stays",
        ("split", "main", "other_push"): "moves",
        ("split", "pull_request", "dependabot"): "stays",
        ("release / build", "other_push"): "moves",
        ("nightly", "schedule"): "moves",
        ("sorry", "main"): "moves",
        ("manual", "workflow_dispatch"): "may_move",
        ("far", "release"): "may_move",
        ("only-hosted", "main"): "ends",
    }
    assert found["summary"] == f"5 jobs to move to {BOX}, 2 that may, 1 to run no more, 1 to stay"


@pytest.mark.parametrize(
    "condition",
    ["github.event.pull_request.draft", "github.actor == 'claude[bot]'", "github.base_ref == 'release'"],
)
def test_a_job_that_moves_only_for_drafts_bots_or_other_bases_is_not_said_to_stay(repo, preview, condition):
    chosen = f"${{{{ {condition} && vars.LINUX_RUNNER || 'ubuntu-latest' }}}}"
    repo.files = workflows(ci=one_job(chosen, "pull_request"))
    assert preview(BOX)["summary"] == f"1 job to move to {BOX}"
    repo.variables["LINUX_RUNNER"] = BOX
    assert "would use paid minutes" in refusal(preview(no_paid_minutes=True))


def test_keeping_forks_off_the_machine_adds_no_doubt_and_their_jobs_save_nothing(repo, preview):
    chosen = "${{ github.event.pull_request.head.repo.fork && 'ubuntu-latest' || vars.LINUX_RUNNER || 'a' }}"
    repo.files = workflows(ci=one_job(chosen, "pull_request", "test"))
    repo.run(Job("test"), pull=1)
    repo.run(Job("test"), fork=True)
    found = preview(BOX)
    assert [job["after"] for job in found["jobs"]] == [[{"labels": [BOX], "group": "", "side": "own"}]]
    assert found["cost"]["jobs"] == 1


def test_legs_are_told_apart_when_the_value_changes_what_a_matrix_excludes(repo, preview):
    matrix = f'{{os: ["{READS}", windows-latest], py: [1, 2], exclude: [{{os: ubuntu-latest, py: 2}}]}}'
    repo.files = workflows(ci=one_job("${{ matrix.os }}", strategy=f"{{matrix: {matrix}}}"))
    assert [(job["name"], job["outcome"], job["old_name"]) for job in preview(BOX)["jobs"]] == [
        (f"job ({BOX}, 1)", "moves", "job (ubuntu-latest, 1)"),
        (f"job ({BOX}, 2)", "moves", None),
        ("job (windows-latest, 1)", "stays", None),
        ("job (windows-latest, 2)", "stays", None),
    ]


def test_jobs_that_share_a_runs_on_by_an_anchor_are_told_apart(repo, preview):
    repo.files = workflows(
        ci=f"""
        on: push
        jobs:
          first:
            runs-on: &runner {READS}
            container: node
          second:
            runs-on: *runner
        """
    )
    assert 'needed by "first".' in only(preview(BOX)["warnings"], "needs_docker")["message"]


def test_a_long_variable_is_read_whole(repo, preview):
    repo.variables["POOLS"] = f'{{"note": "{"x" * 5000}",\n"linux": "ubuntu-latest"}}'
    repo.files = workflows(ci=one_job("${{ vars.LINUX_RUNNER || fromJSON(vars.POOLS).linux }}"))
    repo.variables["LINUX_RUNNER"] = BOX
    found = preview()
    assert (found["summary"], found["refusals"]) == ("1 job to move to ubuntu-latest", [])


def test_a_workflow_s_own_variable_moves_only_its_jobs_and_hides_the_common_one(repo, preview):
    repo.files |= workflows(**{"deploy-site": one_job(READS, name="deploy")})
    found = preview(BOX, workflow="ci.yml")
    assert (found["change"]["variable"], job_named(found, "deploy")["outcome"]) == ("RUNNER_CI", "stays")
    unread = preview(BOX, workflow="deploy-site")
    assert "vars.RUNNER_DEPLOY_SITE || vars.LINUX_RUNNER" in only(unread["warnings"], "variable_not_read")["message"]
    repo.variables["RUNNER_CI"] = "ubuntu-24.04"
    assert "but also RUNNER_CI" in job_named(preview(BOX), "test")["reason"]
    del repo.files[".github/workflows/deploy-site.yml"]
    assert codes(preview(BOX)["warnings"]) == ["nothing_moves"]


@pytest.mark.parametrize(
    ("runs_on", "to", "value", "labels"),
    [
        (READS, [BOX], BOX, [BOX]),
        (READS_JSON, [BOX], f'["{BOX}"]', [BOX]),
        (READS_JSON, ["self-hosted,linux", "linux"], '["self-hosted", "linux"]', ["self-hosted", "linux"]),
        ("""${{ fromJSON(format('["x64", "{0}"]', vars.LINUX_RUNNER || 'a')) }}""", [BOX], BOX, ["x64", BOX]),
    ],
)
def test_the_value_is_written_as_the_workflows_read_it(repo, preview, runs_on, to, value, labels):
    repo.files = workflows(ci=one_job(runs_on))
    found = preview(*to)
    assert (found["change"]["after"], found["jobs"][0]["after"][0]["labels"]) == (value, labels)
    assert not found["refusals"]


def test_a_change_that_would_break_jobs_or_change_nothing_is_to_be_refused(repo, preview):
    assert "NO_CHANGE the repository has no LINUX_RUNNER" in refusal(preview())
    assert "for lack of fromJSON()" in refusal(preview(BOX, "x64"))
    repo.files = workflows(ci=one_job(f"pool-{READS}"))
    assert "for lack of fromJSON()" in refusal(preview(BOX, "x64"))
    repo.files = workflows(a=one_job(READS), b=one_job(READS_JSON))
    assert "JOBS_WOULD_FAIL" in refusal(preview(BOX))
    repo.files, repo.variables = workflows(ci=one_job("${{ vars.LINUX_RUNNER }}")), {"LINUX_RUNNER": BOX}
    assert "ci.yml:4, it would have a runs-on that is empty Give its runs-on a fallback" in refusal(preview())
    assert "NO_CHANGE" in refusal(preview(BOX))


@pytest.mark.parametrize(
    ("wanted", "said"),
    [
        (Wanted(), "say either"),
        (Wanted((BOX,), remove=True), "say either"),
        (Wanted(('["a"]',)), "is not a runner's label"),
        (Wanted(tuple("abcdefghijk")), "more than 10"),
        (Wanted((BOX,), workflow="cii.yml"), 'Did you mean "ci.yml"'),
        (Wanted((BOX,), workflow="broken.yml"), "broken.yml cannot be read"),
    ],
)
def test_a_wrong_wish_is_named(user, repo, wanted, said):
    repo.files |= workflows(broken="on: push")
    with pytest.raises(KeyrunError) as raised:
        user.direct.preview(SLUG, wanted)
    assert said in f"{raised.value.message} {raised.value.hint}"


def test_waits_and_cost_come_from_the_jobs_that_would_have_moved(user, repo, preview):
    repo.runs.clear()
    repo.run(Job("test", wait=7, seconds=1200 * 60), Job("lint"), at=ago(5 * DAY))
    repo.run(Job("test", wait=9, seconds=1200 * 60), at=ago(5 * DAY) + 10 * HOUR)
    repo.run(on_box("other", wait=40, seconds=60), at=ago(DAY), workflow="other.yml")
    user.save(kwh_price=1, idle_watts=10, loaded_watts=60)
    found = preview(BOX)
    waits = {name: each if name == "runners" else each["p95"] for name, each in found["waits"].items()}
    assert waits == {"now_s": 9, "there_s": 40, "queue_s": 10 * HOUR, "runners": 1}
    # 401 of the 2,401 minutes were beyond the plan. 40 hours at 50 W more are 2 kWh.
    assert list(found["cost"].values()) == [2, 2400, 14.4, 0, -2.406, 2, -0.406]
    assert codes(found["warnings"]) == ["long_queue"]
    repo.add_runner(f"{BOX}-2-0a1b2c3d", BOX)
    assert preview(BOX)["waits"]["queue_s"]["p95"] == 0


def test_going_back_to_github_is_priced_with_its_slower_runners(user, repo, preview):
    repo.runs.clear()
    repo.variables["LINUX_RUNNER"] = BOX
    repo.run(on_box(seconds=2000 * 60), at=ago(5 * DAY))
    found = preview()
    assert (found["cost"]["list_usd_after"], found["cost"]["hosted_usd"]) == (18, 6)
    assert codes(found["warnings"]) == ["paid_minutes"]
    repo.private = False
    assert (preview()["cost"]["list_usd_after"], preview()["warnings"]) == (0, [])


def test_it_warns_of_runners_that_are_not_there(repo, preview):
    repo.run(on_box())
    assert preview(BOX)["warnings"] == []
    assert f'Did you mean "{BOX}"' in only(preview("keyrun-bx")["warnings"], "no_such_runner")["message"]
    repo.runners[0]["status"] = "offline"
    assert "just-in-time" not in only(preview(BOX)["warnings"], "no_runner_online")["message"]
    repo.runners.clear()
    assert "between two jobs" in only(preview(BOX)["warnings"], "no_runner_online")["message"]
    repo.forbidden = {"administration"}
    assert codes(preview(BOX)["warnings"]) == ["runners_not_listed"]


def test_it_warns_of_forks_and_of_what_a_job_may_not_find_there(repo, preview):
    repo.run(Job("test"), fork=True)
    assert codes(preview(BOX)["warnings"]) == ["forks"]
    repo.private = False
    repo.add_runner("mac", "macOS", "ARM64", "studio")
    repo.files = workflows(
        ci=one_job(READS, "pull_request_target", services="{db: {image: postgres}}"),
        other=one_job("x", steps='[{run: "echo ${{ vars.LINUX_RUNNER }}"}]'),
        broken="on: push",
    )
    warnings = preview("studio")["warnings"]
    assert codes(warnings) == [
        *("needs_docker", "other_platform", "public_repository", "pull_request_target", "read_by_steps"),
        "workflows_not_read",
    ]
    assert "from linux x64 to macos arm64" in only(warnings, "other_platform")["message"]
    assert codes(preview("ubuntu-24.04")["warnings"]) == ["read_by_steps", "workflows_not_read"]


def test_a_job_that_is_named_after_its_runner_keeps_its_history_and_gets_a_warning(repo, preview):
    repo.files = workflows(ci=one_job("${{ matrix.os }}", strategy=f'{{matrix: {{os: ["{READS}"]}}}}'))
    repo.run(Job("job (ubuntu-latest)"))
    found = preview(BOX)
    assert f'"job (ubuntu-latest)" would be called "job ({BOX})".' in only(found["warnings"], "job_renamed")["message"]
    assert found["cost"]["jobs"] == 1


def test_an_organization_s_variable_shows_through_after_a_removal(repo, preview):
    repo.organization, repo.organization_variables = True, {"LINUX_RUNNER": BOX}
    assert "hides" in only(preview("ubuntu-24.04")["warnings"], "organization_variable")["message"]
    repo.variables["LINUX_RUNNER"] = "ubuntu-24.04"
    found = preview()
    assert "applies in its place" in only(found["warnings"], "organization_variable")["message"]
    assert job_named(found, "test")["after"][0]["labels"] == [BOX]
    assert "standby" in refusal(preview(standby=[BOX]))


def test_the_policy_refuses_paid_minutes_but_for_its_exact_exceptions(repo, preview):
    repo.variables["LINUX_RUNNER"] = BOX
    repo.files |= workflows(release=one_job(READS, name="release"))
    repo.add_runner("spare-1", "spare")

    def refused(*to, exceptions=()):
        return refusal(preview(*to, no_paid_minutes=True, paid_exceptions=list(exceptions)))

    assert not refusal(preview()) and not refused("spare") and not refused(exceptions=[SLUG.upper()])
    assert '"test", "release" of this private repository would use paid minutes on ubuntu-latest' in refused()
    assert "no own runner is known to have big" in refused("big")
    assert '"test" of' in refused(exceptions=[f"{SLUG}:release.yml", f"{SLUG}2", "octo/ap"])
    assert not refused(exceptions=[f"{SLUG}:release.yml", f"{SLUG}:ci.yml"])
    repo.files = workflows(ci="on: push\njobs: {far: {uses: octo/tools/.github/workflows/x.yml@v1}}")
    assert 'not known where "far" would run' in refused()
    repo.files = workflows(ci=one_job("${{ github.event.forced && vars.LINUX_RUNNER || 'ubuntu-latest' }}"))
    assert "would use paid minutes" in refused() and not refused("spare")
    repo.files = {}
    assert "any job that reads it" in refused("ubuntu-latest")
    repo.private = False
    assert not refused("ubuntu-latest")


def test_the_policy_keeps_jobs_off_a_standby_runner_however_they_would_reach_it(repo, preview):
    repo.add_runner("spare-1", "linux", "spare", status="offline")
    repo.run(Job("old", runner="keyrun-attic-2-00ff00ff", labels=("keyrun-attic",)))
    for to, pattern, said in [
        ("linux", "SPARE-*", "the standby runner spare-1 could take"),
        ("self-hosted", "spare", "the standby runner spare-1 could take"),
        ("x64", "attic", "the standby runner keyrun-attic-2 could take"),
        ("linux", "keyrun-attic-2-*", "the standby runner keyrun-attic-2 could take"),
        ("keyrun-new", "keyrun-new-*", "asks for the standby runners"),
    ]:
        assert said in refusal(preview(to, standby=[pattern])), (to, pattern)
        assert not refusal(preview(BOX, standby=[pattern]))
    repo.forbidden = {"administration"}
    assert "Administration (read)" in refusal(preview(BOX, standby=["spare-*"]))
    assert not refusal(preview("ubuntu-24.04", standby=["spare-*"]))


def test_a_standby_runner_that_is_switched_off_and_forgotten_is_no_target_either(repo, preview):
    for to in ("self-hosted", "linux", "X64"):
        assert "keyrun-spare" in refusal(preview(to, standby=["keyrun-spare"])), to
    assert not refusal(preview(BOX, standby=["keyrun-spare"]))
    repo.add_runner("mac", "macOS", "ARM64", status="offline")
    assert not refusal(preview("linux", standby=["mac"]))


def test_a_vendor_s_runners_are_paid_minutes_too(repo, preview):
    assert "would use paid minutes" in refusal(preview("blacksmith-4vcpu-ubuntu-2404", no_paid_minutes=True))
    assert not refusal(preview("blacksmith-4vcpu-ubuntu-2404"))


def test_a_repository_under_an_external_controller_is_read_only(repo, preview):
    assert "octo/* is under an external controller" in refusal(preview(BOX, controlled=["octo/*"]))
    assert not refusal(preview(BOX, controlled=["octo/ap"]))


def test_the_commands_and_the_tool_need_no_server_until_a_request(hub, repo, tmp_path):
    shell = Repo(tmp_path, clean_env(tmp_path) | login(hub))
    asked = "--repo", SLUG, "--to", BOX
    assert "github-hosted (3)" in shell.keyrun("runner", "placement", "show", "--repo", SLUG).text
    text = shell.keyrun("runner", "placement", "preview", *asked).text
    assert f"ubuntu-latest → {BOX}" in text and "$0.18 → $0.00" in text
    assert shell.error("runner", "placement", "request", *asked)["code"] == "no_server"
    found = shell.json("runner", "placement", "preview", *asked, "x64")
    assert found["change"]["after"] == f'["{BOX}", "x64"]'

    async def main():
        async with on_stdio(shell) as client:
            assert await called(client, "ci_placement", repo=SLUG, to=[BOX, "x64"]) == found
            assert len((await called(client, "ci_placement", repo=SLUG))["jobs"]) == 2
            assert await called(client, "ci_request_placement", True, repo=SLUG, to=[BOX]) == "no_server"

    anyio.run(main)
