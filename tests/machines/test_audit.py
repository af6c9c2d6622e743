"""`runner audit`, with the real zizmor."""

import pytest

from tests.support.insights import SLUG, codes, only

pytestmark = pytest.mark.machines

SOUND = """on: push
permissions: {}
jobs:
  t:
    runs-on: ubuntu-latest
    steps:
      - run: make
"""
INJECTED = SOUND.replace("push", "pull_request_target").replace("make", "echo ${{ github.event.pull_request.title }}")


def audit(machine, *arguments, status):
    return machine.json("runner", "audit", *(arguments or ("--repo", SLUG)), status=status)


def test_a_sound_repository_has_no_finding(machine, repo):
    repo.files = {".github/workflows/ci.yml": SOUND}
    repo.add_runner("keyrun-box-1-0123abcd", "keyrun-box")
    found = audit(machine, status=0)
    assert (found["findings"], found["missing"], found["runners"][0]["origin"]) == ([], [], "keyrun")
    assert found["repos"][0]["fork_approval"] == "forks_do_not_run"


def test_strange_runners_lax_approval_and_dangerous_workflows_are_flagged(machine, repo):
    repo.private, repo.organization = False, True
    repo.files = {".github/workflows/label.yml": b"\xef\xbb\xbf" + INJECTED.replace("\n", "\r\n").encode()}
    for name, *labels in [("SHA1HULUD",), ("build", "Shai-Hulud"), ("keyrun-box-1-0123abcd",), ("\x1b[2Jmine",)]:
        repo.add_runner(name, *labels)
    repo.add_runner("shared", to=repo.organization_runners)
    found = audit(machine, status=1)
    assert [(r["owner"], r["origin"], r["is_suspicious"]) for r in found["runners"]] == [
        *[(SLUG, "other", True)] * 2,
        *[(SLUG, "other", False)] * 2,
        ("octo", "other", False),
    ]
    assert codes(each for each in found["findings"] if each["severity"] == "high") == [
        *("fork_approval", "suspicious_runner", "suspicious_runner"),
        *("zizmor:dangerous-triggers", "zizmor:template-injection"),
    ]
    assert codes(found["findings"]).count("unknown_runner") == 3
    for code, line in (("zizmor:template-injection", 7), ("pull_request_target", 1)):
        assert [only(found["findings"], code)[each] for each in ("path", "line")] == [*repo.files, line]
    text = machine.keyrun("runner", "audit", "--repo", SLUG, status=1).text
    assert "Shai-Hulud worm" in text and "label.yml:7" in text and "\x1b" not in text


def test_what_cannot_be_checked_is_said_and_hides_nothing_else(machine, hub, repo):
    repo.forbidden = {"administration", "contents"}
    assert codes(audit(machine, status=3)["missing"]) == [
        "fork_approval_not_read",
        "runners_not_listed",
        "workflows_not_read",
    ]
    other = hub.with_actions(
        "octo/other", files={".github/workflows/a.yml": "a: [", ".github/workflows/b.yaml": INJECTED}
    )
    other.add_runner("old")
    found = audit(machine, "--all", status=1)
    assert [each["repo"] for each in found["repos"]] == [SLUG, "octo/other"]
    assert only(found["findings"], "zizmor:template-injection")["repo"] == "octo/other"
    assert only(found["missing"], "not_linted")["message"].endswith("a.yml")
