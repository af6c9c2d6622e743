"""What is particular to each protocol, and requests that are wrong."""

import json
import os
import socket

import grpc
import pytest
from buildgrid.common.protos.build.bazel.remote.execution.v2 import remote_execution_pb2 as reapi
from buildgrid.common.protos.build.bazel.remote.execution.v2 import remote_execution_pb2_grpc as stubs
from buildgrid.common.protos.google.bytestream import bytestream_pb2
from buildgrid.common.protos.google.bytestream import bytestream_pb2_grpc as streams

from keyrun.cache import wire
from keyrun.cache.images import Images
from keyrun.egress.messages import Unavailable
from tests.support.cache_protocols import PROTOCOLS, TURBO, TWIRP, V1, body_of, result_of, send, sha
from tests.support.registries import Site as Files

ACTIONS, BAZEL, REAPI = (PROTOCOLS[name] for name in ("actions-v2", "bazel", "reapi"))


@pytest.fixture(params=["server", "gateway"])
def main(request, repo):
    if request.param == "server":
        yield repo.token("protected")
    else:
        with repo.gateway(repo.token("protected")) as job:
            yield job


def digest(data):
    return reapi.Digest(hash=sha(data), size_bytes=len(data))


def test_turbo_gets_its_headers_back_and_any_entry_can_be_read_in_part(repo):
    headers, data = {"x-artifact-duration": "12", "x-artifact-tag": "c2lnbmVk"}, os.urandom(2 << 20)
    with repo.gateway(main := repo.token("protected")) as job:
        send(job, "PUT", "/cache/turbo/v8/artifacts/ab?teamId=x", content=data, headers=headers | {"cookie": "no"})
    with repo.gateway(main, node="other") as job:
        for who, method in ((main, "GET"), (main, "HEAD"), (job, "HEAD"), (job, "GET")):
            found = send(who, method, "/cache/turbo/v8/artifacts/ab?slug=y").headers
            assert (headers | {"content-length": str(len(data))}).items() <= found.items() and "cookie" not in found
    for wanted, part in (("5-9", data[5:10]), ("1048570-", data[1048570:]), ("9999999-", b"")):
        for name in ("range", "x-ms-range"):
            got = send(main, "GET", "/cache/turbo/v8/artifacts/ab", headers={name: f"bytes={wanted}"})
            assert (got.status_code, got.content) == (206 if part else 416, part)


def test_no_writer_chooses_a_header_that_readers_are_sent(repo):
    def put(protocol, name):
        query, about = {"protocol": protocol, "key": "k"}, {wire.HEADERS: json.dumps({name: "text/html"})}
        return send(main, "PUT", "/cache/keyrun/entry", params=query, headers=about, content=b"x").status_code

    main = repo.token("protected")
    assert [put("turbo", "set-cookie"), put("nx", "content-type")] == [400, 400]
    assert put("turbo", "x-artifact-tag") < 300


def test_actions_takes_the_first_key_that_matches_and_then_the_newest(main):
    for key in ("deps-linux-1", "deps-linux-2", "deps-mac-1", "deps", "100%_x"):
        ACTIONS.put(main, key, key.encode())
    ACTIONS.put(main, "deps", b"entries never change")
    cases = {
        ("deps-linux-1", "deps"): b"deps-linux-1",
        ("deps-linux-9", "deps-linux-", "deps"): b"deps-linux-2",
        ("other", "deps"): b"deps",
        ("deps-",): b"deps-mac-1",
        ("other", "%", "100__"): None,
    }
    assert {keys: ACTIONS.get(main, *keys) for keys in cases} == cases
    assert PROTOCOLS["actions-v1"].get(main, "other,deps-mac") == b"deps-mac-1"
    assert not ACTIONS.call(main, "GetCacheEntryDownloadURL", key="deps", version="another")["ok"]


def test_publishing_keeps_which_entry_is_newest_and_who_wrote_it_first(repo):
    one, other, reader = repo.token("protected", job="1"), repo.token("protected", job="2"), repo.token("fork")
    for key in ("deps-z", "deps-m", "deps-a", "deps-n", "same"):
        ACTIONS.put(one, key, key.encode())
    ACTIONS.put(other, "same", b"later")
    for job in (one, other):
        TURBO.put(job, "equal", b"equal")
    TURBO.put(one, "changed", b"old")
    TURBO.put(other, "changed", b"new")
    for job in (one, other):
        job.end("finished")
    assert [ACTIONS.get(reader, key) for key in ("deps-", "same")] == [b"deps-n", b"same"]
    assert [each["key"] for each in other.details()["entries"]] == [sha("changed")]
    assert TURBO.get(reader, "changed") == b"new"


def test_a_key_that_is_taken_is_refused_in_the_words_that_buildkit_goes_on_after(main):
    """It saves an index as NAME#1, NAME#2, and so on, and tries the next number after a conflict."""
    ACTIONS.put(main, "index#1", b"first")
    taken = send(main, "POST", f"{TWIRP}CreateCacheEntry", json={"key": "index#1", "version": "v"})
    assert (taken.status_code, taken.json()["code"]) == (409, "already_exists")
    taken = send(main, "POST", f"{V1}caches", json={"key": "index#1", "version": "v"}).json()
    assert "AlreadyExists" in taken["typeKey"] and taken["message"]
    ACTIONS.put(main, "index#2", b"second")
    assert ACTIONS.get(main, "index#") == b"second"


def test_a_manifest_is_a_miss_unless_its_blobs_are_there_and_never_passes_for_another_registrys(main):
    blobs, path = [os.urandom(9), os.urandom(9)], "/v2/library/app/manifests/1"
    config, layer = ({"digest": f"sha256:{sha(blob)}"} for blob in blobs)
    send(main, "PUT", path, json={"config": config, "layers": [layer]})
    for blob in blobs:
        assert body_of(send(main, "GET", path)) is None
        send(main, "POST", "/v2/app/blobs/uploads/", params={"digest": f"sha256:{sha(blob)}"}, content=blob)
    assert body_of(send(main, "GET", path))
    assert body_of(send(main, "GET", path, params={"ns": "other.example.test"})) is None


def test_a_stream_must_be_of_the_size_and_range_that_it_names(repo):
    main, name = repo.token("protected"), f"blobs/{sha(b'1234')}"
    with grpc.insecure_channel(main.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        stub, login = streams.ByteStreamStub(channel), [("authorization", f"Bearer {main.token}")]
        with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
            sent = bytestream_pb2.WriteRequest(resource_name=f"uploads/1/{name}/5", data=b"1234", finish_write=True)
            stub.Write(iter([sent]), metadata=login)
        with pytest.raises(grpc.RpcError, match="OUT_OF_RANGE"):
            list(stub.Read(bytestream_pb2.ReadRequest(resource_name=f"{name}/4", read_offset=5), metadata=login))


def test_an_upload_in_pieces_is_kept_only_if_it_is_whole(main):
    upload = f"{V1}caches/" + str(
        send(main, "POST", f"{V1}caches", json={"key": "gap", "version": "v"}).json()["cacheId"]
    )
    for start in (0, 5):
        send(main, "PATCH", upload, content=b"1234", headers={"content-range": f"bytes {start}-{start + 3}/*"})
    assert [send(main, "POST", upload, json={"size": size}).status_code for size in (8, 9)] == [400, 400]

    main.http.put(ACTIONS.call(main, "CreateCacheEntry", key="short")["signed_upload_url"], content=b"1234")
    assert not ACTIONS.call(main, "FinalizeCacheEntryUpload", key="short", size_bytes="5")["ok"]
    assert [ACTIONS.get(main, key) for key in ("gap", "short")] == [None, None]
    assert ACTIONS.call(main, "FinalizeCacheEntryUpload", key="short", sizeBytes=4)["ok"], "as BuildKit spells it"

    place = send(main, "POST", "/v2/app/blobs/uploads/").headers["location"]
    assert send(main, "PATCH", place, content=b"12", headers={"content-range": "2-3"}).status_code == 416
    send(main, "PATCH", place, content=b"12")
    wrong = send(main, "PUT", place, params={"digest": f"sha256:{sha(b'1234')}"})
    assert wrong.json()["errors"][0]["code"] == "DIGEST_INVALID"
    assert send(main, "PUT", f"/cache/bazel/cas/{sha(b'1234')}", content=b"12").status_code == 400


def test_a_reader_is_refused_in_words_that_its_client_shows(repo):
    fork = repo.token("fork")
    assert ACTIONS.call(fork, "CreateCacheEntry", key="k")["message"].startswith("cache write denied: ")
    assert send(fork, "PUT", "/cache/webdav/.sccache_check").status_code == 403
    asked = reapi.GetCapabilitiesRequest()
    offered = REAPI.call(fork, stubs.CapabilitiesStub, "GetCapabilities", asked).cache_capabilities
    assert not offered.action_cache_update_capabilities.update_enabled
    challenge = fork.http.get(f"{fork.url}/v2/")
    assert (challenge.status_code, challenge.headers["www-authenticate"]) == (401, 'Basic realm="keyrun"')


def test_the_registry_takes_buildkits_requests_and_passes_cranes_checks(repo):
    main, config = repo.token("protected"), b'{"layers": []}'
    named = {"digest": f"sha256:{sha(config)}"}
    place = send(main, "POST", "/v2/a/cache/blobs/uploads/", params={"mount": named["digest"], "from": "b"})
    assert place.status_code == 202
    assert send(main, "PUT", place.headers["location"], params=named, content=config).status_code == 201
    assert send(main, "POST", "/v2/b/blobs/uploads/", params={"mount": named["digest"]}).status_code == 201
    kind = "application/vnd.oci.image.index.v1+json"
    index = {"mediaType": kind, "manifests": [{"mediaType": "application/vnd.buildkit.cacheconfig.v0", **named}]}
    made = send(main, "PUT", "/v2/a/cache/manifests/buildcache", json=index)
    for path in ("/v2/a/cache/manifests/buildcache", made.headers["location"]):
        got = send(main, "GET", path)
        assert (got.json(), got.headers["content-type"]) == (index, kind)
        assert got.headers["docker-content-digest"] == f"sha256:{sha(got.content)}"
        assert got.headers["content-security-policy"] == "sandbox"

    (layer := repo.folder / "layer.tar").write_bytes(bytes(1024))
    with repo.gateway(main) as job:
        repo.site.crane("append", "--oci-empty-base", "-f", layer, "-t", f"{job.env['KEYRUN_CACHE_REGISTRY']}/app:1")
    with repo.gateway(main, node="other") as job:
        assert "PASS" in repo.site.crane("validate", "--remote", f"{job.env['KEYRUN_CACHE_REGISTRY']}/app:1")


def test_an_action_result_is_a_miss_unless_all_its_outputs_are_there(main):
    file, inner = os.urandom(9), os.urandom(9)
    tree = reapi.Tree(children=[{"files": [{"name": "f", "digest": digest(inner)}]}]).SerializeToString()
    result = result_of(file)
    result.output_directories.add(path="d", tree_digest=digest(tree))
    result.stdout_digest.CopyFrom(digest(b""))
    send(main, "PUT", path := f"/cache/bazel/ac/{sha('key')}", content=result.SerializeToString())
    for blob in (file, tree, inner):
        assert body_of(send(main, "GET", path)) is None
        send(main, "PUT", f"/cache/bazel/cas/{sha(blob)}", content=blob)
    assert body_of(send(main, "GET", path)) == result.SerializeToString()
    assert body_of(send(main, "GET", f"/cache/bazel/cas/{sha(b'')}")) == b""


def test_reapis_batches_and_trees(repo):
    def call(method, request):
        return REAPI.call(main, stubs.ContentAddressableStorageStub, method, request)

    main, leaf = repo.token("protected"), reapi.Directory(files=[{"name": "f"}]).SerializeToString()
    folders = [{"name": name, "digest": digest(data)} for name, data in (("a", leaf), ("b", leaf), ("c", b"lost"))]
    root = reapi.Directory(directories=folders).SerializeToString()
    sent = [{"digest": digest(named), "data": data} for named, data in ((leaf, leaf), (root, root), (b"lost", b"x"))]
    answers = call("BatchUpdateBlobs", reapi.BatchUpdateBlobsRequest(requests=sent)).responses
    assert [each.status.code for each in answers] == [0, 0, grpc.StatusCode.INVALID_ARGUMENT.value[0]]
    asked = [digest(data) for data in (leaf, b"", b"lost")]
    assert (
        list(call("FindMissingBlobs", reapi.FindMissingBlobsRequest(blob_digests=asked)).missing_blob_digests)
        == asked[2:]
    )
    answers = call("BatchReadBlobs", reapi.BatchReadBlobsRequest(digests=asked)).responses
    assert [(each.data, each.status.code) for each in answers] == [(leaf, 0), (b"", 0), (b"", 5)]
    pages = call("GetTree", reapi.GetTreeRequest(root_digest=digest(root)))
    assert [each.SerializeToString() for page in pages for each in page.directories] == [root, leaf]
    REAPI.put(main, "large", large := os.urandom(5 << 20))
    assert REAPI.get(main, "large") == BAZEL.get(main, "large") == large


def test_a_registry_that_wants_a_token_first_gets_one(tmp_path):
    """As the distribution specification's token flow has it. The layers are elsewhere, where no token may go."""

    class Guarded(Files):
        def respond(self, path, headers):
            if path.startswith("/v2/") and headers["Authorization"] != "Bearer short":
                return 401, {"WWW-Authenticate": f'Bearer realm="{self.url}/token",service="a, b"'}, b""
            return super().respond(path, headers)

    with Guarded() as registry, Files() as storage:
        registry.files["/token"], storage.files["/layer"] = b'{"token": "short"}', b"layer"
        registry.redirects = {f"/v2/app/blobs/sha256:{sha(data)}": f"{storage.url}/layer" for data in (b"layer", b"x")}
        images = Images(str(tmp_path), 1000, {"a.test": registry.url})
        with images.fetch(f"a.test/app/blobs/sha256:{sha(b'layer')}").body as body:
            assert body.read() == b"layer" and storage.authorizations == [None]
        assert "/token?service=a%2C+b&scope=repository%3Aapp%3Apull" in registry.targets
        with pytest.raises(Unavailable, match="other bytes"):
            images.fetch(f"a.test/app/blobs/sha256:{sha(b'x')}")
        images.upstream.close()


def test_wrong_requests_get_a_refusal_and_never_a_server_error(repo):
    main, odd = repo.token("protected"), ["", "\0", "\ud800", "é" * 2000, 1, -1, 2**70, 1e999, None, [], [[]], {}, True]
    fields = [
        "key",
        "version",
        "keys",
        "restore_keys",
        "size",
        "cacheSize",
        "size_bytes",
        "protocol",
        "after",
        "restores",
    ]
    methods = ("CreateCacheEntry", "GetCacheEntryDownloadURL", "FinalizeCacheEntryUpload")
    paths = [f"{V1}caches", f"{V1}caches/1", *(TWIRP + method for method in methods)]
    paths += [f"/cache/keyrun/{route}" for route in ("find", "search", "report", "purged")]
    for path in paths:
        for value in odd:
            sound = {"key": "k", "version": "v", "protocol": "nx"}
            for body in (
                dict.fromkeys(fields, value),
                {name: [value, value] for name in fields} | sound,
                {**sound, "key": value},
            ):
                send(main, "POST", path, content=json.dumps(body))
            send(
                main,
                "POST",
                path,
                content=json.dumps({"after": [1, value], "restores": [["nx", value, "job", 1, value, 1]]}),
            )
        assert send(main, "POST", path, content=b"[" * 100_000).status_code == 400
        assert send(main, "POST", path, content=bytes(5 << 20)).status_code == 413
    for base in (
        "webdav/",
        "bazel/ac/",
        "actions/archives/",
        "npm/",
        "pypi/files/",
        "pypi/simple/",
        "go/",
        "signed/",
        "",
    ):
        for rest in ("", "%00", "%ff/%ff", "a" * 3000, "../..", "%2e%2e/-/%2e%2e.tgz", "AAAA", "a/@v/v1.0.0.info"):
            for method in ("GET", "HEAD", "PUT", "DELETE", "PROPFIND"):
                send(main, method, f"/cache/{base}{rest}")
                send(main, method, f"/v2/{base}blobs/{rest}")
    assert TURBO.get(main, "still there") is None


def test_endless_headers_are_cut_off(cached):
    with socket.create_connection(("127.0.0.1", int(cached.url.rpartition(":")[2]))) as connection:
        connection.sendall(b"GET /v2/ HTTP/1.1\r\nx: ")
        with pytest.raises(ConnectionError):
            for _ in range(1000):
                connection.sendall(b"x" * 100_000)
