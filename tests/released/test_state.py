"""What each release stored still opens, whole."""

import os

import pytest

from keyrun.toolchains.host import host_platform
from tests.released import state
from tests.support.site import Site

each_release = pytest.mark.parametrize("archive", sorted(state.STATES.iterdir()), ids=lambda path: path.name)
CAN_RUN = host_platform() == "linux/amd64"
"""The platform in the states' locks."""


def within(then, now):
    """What is printed now, less the fields that have been added since."""
    if isinstance(then, dict) and isinstance(now, dict):
        return {name: within(then[name], value) for name, value in now.items() if name in then}
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return list(map(within, then, now))
    return now


def assert_outputs(repo, words, folder, *which):
    repo.json("outputs", "sort", "--to", folder, *which)
    assert (folder / "out/link").read_text() == repo.keyrun("logs", "sort", *which).text == words
    assert (folder / "out/link").is_symlink() and os.access(folder / "out/sorted.txt", os.X_OK)


@each_release
def test_a_laptop_keeps_its_history_its_results_and_their_signatures(archive, tmp_path):
    then, laptop = state.unpack(archive, tmp_path), state.laptop_in(tmp_path)
    for args, printed in then["laptop"]:
        assert within(printed, laptop.json(*args)) == printed, args
    assert_outputs(laptop, "apple\nfig\npear\n", tmp_path / "fetched")
    assert laptop.plan("count").each("state") == {"sort": "hit", "count": "hit"}
    audit = laptop.json("audit", "--sample", 10 if CAN_RUN else 0)
    assert [audit[count] for count in ("checked", "damaged", "rerun", "wrong")] == [4, 0, 4 * CAN_RUN, 0]


def test_an_earlier_backup_is_kept_out_of_a_later_schema(tmp_path):
    state.unpack(state.STATES / "0.1.0.tar.xz", tmp_path / "old")
    key, site = tmp_path / "old/server-0/home/server/master.key", Site(tmp_path / "new")
    assert site.on_server("backup", tmp_path / "none.tar", status=2)["error"]["code"] == "no_records"
    refusal = site.on_server("restore", state.BACKUPS / "0.1.0.tar.xz", "--master-key", key, status=2)
    assert refusal["error"]["code"] == "conflict"


@each_release
@pytest.mark.parametrize("is_restored", [False, True], ids=["in place", "from its backup"])
def test_a_server_keeps_its_runs_tokens_secret_budget_and_cache(archive, is_restored, tmp_path):
    then, site = state.unpack(archive, tmp_path), Site(tmp_path, **state.SETTINGS)
    if is_restored:
        state.restore(state.BACKUPS / archive.name, site)
    tokens, passed = then["tokens"], ("--run", then["passed"], "--remote")
    with site:
        project = state.client_of(site, tokens["owner"])
        for args, printed in then["server"]:
            now = project.json(*args)
            if args == ["audit-log"]:  # the site has just made a token of its own
                now["entries"] = now["entries"][-len(printed["entries"]) :]
            if args == ["budget", "show"]:  # that day is over
                for each in (printed, now):
                    each["budgets"] = [budget for budget in each["budgets"] if budget["period"] == "total"]
            assert within(printed, now) == printed, args
        assert_outputs(project, "apple\npear\n", tmp_path / "fetched", *passed)
        proof = ("--tier", "protected", "--outputs", tmp_path / "fetched", "--run", then["passed"])
        assert project.json("provenance", "verify", "sort", *proof)["verified"]

        site.api("GET", "/runs", tokens["viewer"])
        site.api("GET", "/tokens", tokens["viewer"], 403)
        site.api("GET", "/runs", tokens["revoked"], 401)
        entry = site.http.get(f"{site.url}/cache/webdav/entry", headers={"Authorization": f"Bearer {tokens['cache']}"})
        assert (entry.content == state.ENTRY) != is_restored  # a backup leaves the cache out
        with site.records() as db:
            counted = db.execute("SELECT status, sum(runs) FROM run_totals GROUP BY status ORDER BY status")
            assert counted == db.execute("SELECT status, count(*) FROM runs GROUP BY status ORDER BY status")

        if CAN_RUN:
            project.git("remote", "add", "origin", tmp_path / "app.git")
            run = project.verdict(commit := project.push("main"), check="merged")
            # `deploy` passes only if it is given the secret's value.
            assert (run["status"], run.each("source")) == ("PASSED", {"sort": "hit", "count": "hit", "deploy": "ran"})
            project.until_verified(commit)
