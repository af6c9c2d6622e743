"""Tiers, quotas and damage."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cache import Cached
from tests.support.cache_protocols import PROTOCOLS, TURBO, send, sha
from tests.support.repo import Repo, clean_env, wait_until

SIZES = pytest.mark.parametrize("size", [100, 3 << 20])


def copies(data, *folders):
    return [path for folder in folders for path in folder.rglob(sha(data))]


def flip(path):
    """As quietly as it can be done."""
    before = path.stat()
    with path.open("r+b") as stream:
        first = stream.read(1)
        stream.seek(0)
        stream.write(bytes([first[0] ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def entry():
    return os.urandom(9 << 10)


@SIZES
def test_a_read_fills_each_nearer_tier_and_a_purge_empties_them_all(scaled, tmp_path, size):
    repo, data = Cached(scaled, tmp_path), os.urandom(size)
    main, readers, homes = repo.token("protected"), [], [server.home for server in scaled.servers]
    TURBO.put(main, "key", data)
    (written,) = copies(data, *homes)
    (other,) = (server.url for server in scaled.servers if server.home not in written.parents)
    for node, tiers in (("a", ["bucket", "job"]), ("a", ["node", "job"]), ("b", ["server", "job"])):
        readers.append(reader := repo.token("fork"))
        with repo.gateway(reader, node=node, server=other) as job:
            assert [TURBO.get(job, "key"), TURBO.get(job, "key")] == [data, data]
        assert sorted(reader.tiers(2)) == sorted(tiers)
    assert all(each["bytes"] == size and each["seconds"] > 0 for each in reader.details()["restores"])
    assert len(copies(data, *homes, tmp_path)) == 4

    with repo.gateway(readers[0], node="a") as job:
        assert TURBO.get(job, "key") == data
        assert [each["writer"]["writer"] for each in main.purge()["readers"]] == [each.writer for each in readers]
        assert TURBO.get(job, "key") is None
    with repo.gateway(readers[0], node="b"):
        pass
    wait_until(lambda: not copies(data, *homes, tmp_path, scaled.folder.parent / "minio0"), pause_s=0.2)


def test_two_servers_on_postgresql_are_one_cache(scaled, tmp_path):
    """Each request goes to the other server, in the middle of an upload too."""
    repo, data = Cached(scaled, tmp_path), os.urandom(40)
    job, reader, protocols = repo.token("protected", job="build"), repo.token("pull-request"), dict(PROTOCOLS)
    del protocols["reapi"]
    for name, protocol in protocols.items():
        protocol.put(job, f"{name}-Z-é", data)
        assert (protocol.get(job, f"{name}-Z-é"), protocol.get(reader, f"{name}-Z-é")) == (data, None)
    job.end("finished")
    assert {protocol.get(reader, f"{name}-Z-é") for name, protocol in protocols.items()} == {data}
    assert protocols["actions-v2"].get(reader, "none", "actions-v2-Z") == data
    assert protocols["actions-v2"].get(reader, "none", "actions-v2-z", "actions-v2Z") is None
    scaled.api("POST", "/expire")
    wait_until(lambda: repo.stats()["hits"] > len(protocols))
    assert TURBO.get(reader, "turbo-Z-é") == data


@SIZES
def test_damage_on_the_node_is_mended_from_the_server_and_damage_there_is_a_miss(repo, size):
    main, data = repo.token("protected"), os.urandom(size)
    with repo.gateway(main) as job:
        TURBO.put(job, "key", data)
    flip(*copies(data, repo.folder))
    with repo.gateway(reader := repo.token("fork")) as job:
        assert TURBO.get(job, "key") == data
    assert reader.tiers(1) == ["server"]
    TURBO.put(main, "key", data := os.urandom(size))
    flip(*copies(data, repo.site.folder))
    assert TURBO.get(main, "key") is None and not main.details()["entries"]
    TURBO.put(main, "key", data)
    assert TURBO.get(main, "key") == data


def test_jobs_on_one_node_fetch_a_large_entry_once_and_the_stores_bound_covers_it(repo):
    reader, data = repo.token("fork"), os.urandom(30 << 20)
    TURBO.put(repo.token("protected"), "key", data)
    with repo.gateway(reader) as one, repo.gateway(reader) as two, ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda job: sha(TURBO.get(job, "key")), [one, two])) == {sha(data)}
    assert sorted(reader.tiers(2)) == ["node", "server"] and copies(data, repo.folder)
    Repo(repo.folder, clean_env(repo.folder) | repo.env(None)).json("gc", "--max-size", "1MiB")
    assert not copies(data, repo.folder)


@pytest.mark.parametrize("token_class", ["protected", "pull-request"])
def test_a_space_that_is_full_loses_what_was_used_longest_ago(tight, token_class):
    writer, room = tight.token(token_class), {"protected": 4, "pull-request": 3}[token_class]
    stored = {str(number): entry() for number in range(room + 1)}
    for key, data in stored.items():
        if key == str(room):
            assert TURBO.get(writer, "0")
        TURBO.put(writer, key, data)
    assert [key for key in stored if TURBO.get(writer, key) is None] == ["1"]
    assert not copies(stored["1"], tight.site.folder)
    (space,) = (each for each in tight.stats()["spaces"] if each["repository"])
    assert (space["entries"], space["bytes"]) == (room, room * 9 << 10)


def test_overlays_make_room_only_among_themselves_and_a_job_that_fails_pushes_nothing_out(tight):
    main, failing = tight.token("protected"), tight.token("protected", job="red")
    pulls = [tight.token("pull-request") for _ in range(3)]
    for writer in (main, failing, *pulls):
        for number in range(3):
            TURBO.put(writer, f"{writer.writer} {number}", entry())
    failing.end("failed")
    assert [len(writer.details()["entries"]) for writer in (main, failing, *pulls)] == [3, 0, 0, 3, 3]


def test_an_entry_larger_than_its_quota_is_refused_as_each_client_can_bear_and_evicts_nothing(tight):
    main, large = tight.token("protected"), os.urandom(41 << 10)
    TURBO.put(main, "kept", b"small")
    statuses = {name: PROTOCOLS[name].put(main, "large", large).status_code for name in ("turbo", "nx", "gradle")}
    assert statuses == {"turbo": 413, "nx": 403, "gradle": 200}
    assert "at most 39 KiB" in TURBO.put(main, "large", iter([large])).json()["error"]["message"]
    with tight.gateway(main) as job:
        assert TURBO.put(job, "large", large).status_code == 200
    assert "an entry may have at most 39 KiB" in job.said
    assert [each["size"] for each in main.details()["entries"]] == [5]


def test_unfinished_uploads_share_one_bound_and_a_pull_requests_push_out_none_of_a_protected_jobs(tight):
    def begin(writer):
        place = send(writer, "POST", "/v2/app/blobs/uploads/").headers["location"]
        send(writer, "PATCH", place, content=(data := entry()))
        return lambda who: send(who, "PUT", place, params={"digest": f"sha256:{sha(data)}"}).status_code

    finish = begin(main := tight.token("protected"))
    begun = [(pull := tight.token("pull-request"), begin(pull)) for _ in range(20)]
    assert sum(each["bytes"] for each in tight.stats()["spaces"] if each["kind"] == "parts") < 130 << 10
    assert [begun[0][1](begun[0][0]), begun[-1][1](begun[0][0]), begun[-1][1](begun[-1][0])] == [400, 400, 201]
    assert finish(main) == 201
