"""The one write rule, over every protocol."""

import os

import pytest

from tests.support.cache import Cached, Identity
from tests.support.cache_protocols import PROTOCOLS, sha

pytestmark = pytest.mark.parametrize("name", PROTOCOLS)


def fresh():
    return os.urandom(40)


def seen(protocol, key, *readers):
    return [protocol.get(reader, key) for reader in readers]


def test_who_reads_what_each_class_writes(repo, name):
    protocol, data = PROTOCOLS[name], fresh()
    tokens = {kind: repo.token(kind) for kind in ("protected", "pull-request", "fork", "release")}
    tokens |= {"other main": repo.token("protected"), "other pull": repo.token("pull-request")}
    tokens |= {f"scope {n}": repo.token("pull-request", scope="pull 7") for n in (1, 2)}
    tokens |= {"fork of the scope": repo.token("fork", scope="pull 7")}
    neighbour = Cached(repo.site, repo.folder)
    tokens |= {"neighbour": neighbour.token("protected"), "its pull": neighbour.token("pull-request", scope="pull 7")}
    tokens |= {"stranger": Identity(repo.site, "unknown"), "owner of the API": Identity(repo.site, repo.site.owner)}
    of_repository = {"protected", "other main", "pull-request", "other pull", "scope 1", "scope 2", "fork"}
    expected = {
        "protected": of_repository | {"fork of the scope"},
        "pull-request": {"pull-request"},
        "scope 1": {"scope 1", "scope 2"},
        "neighbour": {"neighbour", "its pull"},
        **{writer: set() for writer in ("fork", "fork of the scope", "release", "stranger", "owner of the API")},
    }
    for writer, readers in expected.items():
        protocol.put(tokens[writer], writer, data + writer.encode())
        found = {reader: got for reader, token in tokens.items() if (got := protocol.get(token, writer))}
        assert found == dict.fromkeys(readers, data + writer.encode()), writer


def test_a_pull_request_changes_nothing_for_others_whether_it_writes_first_or_last(repo, name):
    protocol, good, bad = PROTOCOLS[name], fresh(), fresh()
    main, pull, other = repo.token("protected"), repo.token("pull-request"), repo.token("pull-request")
    protocol.put(pull, "first", bad)
    assert seen(protocol, "first", main, other) == [None, None]
    for key in ("first", "last"):
        protocol.put(main, key, good)
        protocol.put(pull, key, bad)
        assert seen(protocol, key, main, other, repo.token("fork")) == [good] * 3


@pytest.mark.parametrize("outcome", ["finished", "failed", "revoked"])
def test_a_protected_job_publishes_only_by_finishing_and_its_token_ends_with_it(repo, name, outcome):
    protocol, data = PROTOCOLS[name], fresh()
    job, reader = repo.token("protected", job="build"), repo.token("protected")
    protocol.put(job, "early", data)
    assert seen(protocol, "early", job, reader) == [data, None]
    assert job.end(outcome)["state"] == outcome
    protocol.put(job, "late", data)
    assert seen(protocol, "early", job, reader) == [None, data if outcome == "finished" else None]
    assert protocol.get(reader, "late") is None
    assert {space["kind"] for space in repo.stats()["spaces"] if space["repository"]} <= {"shared"}


def test_a_purge_takes_one_writers_entries_and_names_who_read_them(repo, name):
    protocol, data, kept = PROTOCOLS[name], fresh(), fresh()
    bad, good, reader, bystander = (repo.token(kind) for kind in ("protected", "protected", "pull-request", "fork"))
    protocol.put(bad, "bad", data)
    protocol.put(good, "good", kept)
    assert (protocol.get(reader, "bad"), protocol.get(bystander, "good")) == (data, kept)
    assert not bad.purge(dry_run=True)["is_done"] and protocol.get(reader, "bad") == data
    purged = bad.purge()
    assert purged["entries"] and [each["writer"]["writer"] for each in purged["readers"]] == [reader.writer]
    protocol.put(bad, "again", data)
    assert [protocol.get(reader, key) for key in ("bad", "again", "good")] == [None, None, kept]
    assert not list(repo.site.servers[0].home.glob(f"server/cache/*/{sha(data)}"))
