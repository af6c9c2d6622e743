"""Each protocol's requests, as its clients make them, behind one pair of calls.

`who` has a `url`, a `token` and an `http` client. `put` does not mind a refusal, and `get` gives None for a miss.
"""

import base64
import hashlib
import json

import grpc
from buildgrid.common.protos.build.bazel.remote.execution.v2 import remote_execution_pb2 as reapi
from buildgrid.common.protos.build.bazel.remote.execution.v2 import remote_execution_pb2_grpc as reapi_stubs
from buildgrid.common.protos.google.bytestream import bytestream_pb2, bytestream_pb2_grpc

TWIRP = "/twirp/github.actions.results.api.v1.CacheService/"
V1 = "/cache/actions/_apis/artifactcache/"


def sha(data):
    return hashlib.sha256(data if isinstance(data, bytes) else data.encode()).hexdigest()


def send(who, method, path, **options):
    headers = {"authorization": f"Bearer {who.token}"} | options.pop("headers", {})
    response = who.http.request(method, path if "://" in path else who.url + path, headers=headers, **options)
    assert response.status_code < 500, response.text
    return response


def body_of(response):
    assert response.status_code in (200, 204, 401, 404), response.text
    return response.content if response.status_code == 200 else None


class Plain:
    def __init__(self, path):
        self.path = path

    def put(self, who, key, data):
        return send(who, "PUT", self.path.format(sha(key)), content=data)

    def get(self, who, key):
        return body_of(send(who, "GET", self.path.format(sha(key))))


def result_of(data):
    file = reapi.OutputFile(path="out", digest=reapi.Digest(hash=sha(data), size_bytes=len(data)))
    return reapi.ActionResult(output_files=[file])


class BazelHttp:
    def put(self, who, key, data):
        send(who, "PUT", f"/cache/bazel/cas/{sha(data)}", content=data)
        send(who, "PUT", f"/cache/bazel/ac/{sha(key)}", content=result_of(data).SerializeToString())

    def get(self, who, key):
        if result := body_of(send(who, "GET", f"/cache/bazel/ac/{sha(key)}")):
            digest = reapi.ActionResult.FromString(result).output_files[0].digest
            return body_of(send(who, "GET", f"/cache/bazel/cas/{digest.hash}"))
        return None


class BazelGrpc:
    def put(self, who, key, data):
        name, half = f"main/uploads/1/blobs/{sha(data)}/{len(data)}", len(data) // 2
        first = bytestream_pb2.WriteRequest(resource_name=name, data=data[:half])
        last = bytestream_pb2.WriteRequest(write_offset=half, data=data[half:], finish_write=True)
        self.call(who, bytestream_pb2_grpc.ByteStreamStub, "Write", iter([first, last]))
        update = reapi.UpdateActionResultRequest(action_digest={"hash": sha(key)}, action_result=result_of(data))
        self.call(who, reapi_stubs.ActionCacheStub, "UpdateActionResult", update)

    def get(self, who, key):
        asked = reapi.GetActionResultRequest(action_digest={"hash": sha(key)})
        if result := self.call(who, reapi_stubs.ActionCacheStub, "GetActionResult", asked):
            digest = result.output_files[0].digest
            asked = bytestream_pb2.ReadRequest(resource_name=f"main/blobs/{digest.hash}/{digest.size_bytes}")
            return b"".join(each.data for each in self.call(who, bytestream_pb2_grpc.ByteStreamStub, "Read", asked))
        return None

    def call(self, who, stub, method, request):
        with grpc.insecure_channel(who.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
            try:
                answer = getattr(stub(channel), method)(request, metadata=[("authorization", f"Bearer {who.token}")])
                return list(answer) if method in ("Read", "GetTree") else answer
            except grpc.RpcError as error:
                assert error.code().name in ("NOT_FOUND", "PERMISSION_DENIED", "UNAUTHENTICATED"), error
                return None


class ActionsV1:
    def put(self, who, key, data):
        reserved = send(who, "POST", f"{V1}caches", json={"key": key, "version": "v", "cacheSize": len(data)})
        if reserved.is_success:
            upload, half = f"{V1}caches/{reserved.json()['cacheId']}", len(data) // 2
            for start, piece in ((half, data[half:]), (0, data[:half])):
                place = {"content-range": f"bytes {start}-{start + len(piece) - 1}/*"}
                send(who, "PATCH", upload, content=piece, headers=place)
            send(who, "POST", upload, json={"size": len(data)})

    def get(self, who, key):
        hit = body_of(send(who, "GET", f"{V1}cache", params={"keys": key, "version": "v"}))
        return hit and body_of(who.http.get(json.loads(hit)["archiveLocation"]))


class ActionsV2:
    def put(self, who, key, data):
        if url := self.call(who, "CreateCacheEntry", key=key).get("signed_upload_url"):
            names = [base64.b64encode(name).decode() for name in (b"one", b"two")]
            for name, piece in ((names[1], data[3:]), (names[0], data[:3])):
                assert who.http.put(url, params={"comp": "block", "blockid": name}, content=piece).status_code == 201
            listed = "".join(f"<Latest>{name}</Latest>" for name in names)
            who.http.put(url, params={"comp": "blocklist"}, content=f"<BlockList>{listed}</BlockList>")
            self.call(who, "FinalizeCacheEntryUpload", key=key, size_bytes=str(len(data)))

    def get(self, who, key, *restore_keys):
        url = self.call(who, "GetCacheEntryDownloadURL", key=key, restore_keys=restore_keys).get("signed_download_url")
        return body_of(who.http.get(url)) if url else None

    def call(self, who, method, **fields):
        return send(who, "POST", TWIRP + method, json={"version": "v", **fields}).json()


class Oci:
    def put(self, who, key, data):
        started = send(who, "POST", "/v2/app/blobs/uploads/")
        if started.is_success:
            place = send(who, "PATCH", started.headers["location"], content=data[:3]).headers["location"]
            send(who, "PUT", place, params={"digest": f"sha256:{sha(data)}"}, content=data[3:])
        send(who, "PUT", f"/v2/app/manifests/{sha(key)}", json={"layers": [{"digest": f"sha256:{sha(data)}"}]})

    def get(self, who, key):
        manifest = body_of(send(who, "GET", f"/v2/app/manifests/{sha(key)}"))
        return manifest and body_of(send(who, "GET", f"/v2/app/blobs/{json.loads(manifest)['layers'][0]['digest']}"))


TURBO = Plain("/cache/turbo/v8/artifacts/{}")
PROTOCOLS = {
    "turbo": TURBO,
    "nx": Plain("/cache/nx/v1/cache/{}"),
    "gradle": Plain("/cache/gradle/{}"),
    "webdav": Plain("/cache/webdav/a/b/{}"),
    "bazel": BazelHttp(),
    "reapi": BazelGrpc(),
    "actions-v1": ActionsV1(),
    "actions-v2": ActionsV2(),
    "oci": Oci(),
    # What GOCACHEPROG's entries, and all others, travel by from a gateway.
    "gocache": Plain("/cache/keyrun/entry?protocol=gocache&key={}"),
}
