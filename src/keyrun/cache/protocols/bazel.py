"""Bazel's remote cache over HTTP. Its entries are the ones that REAPI reads and writes."""

import os
import re

from keyrun.cache.calls import BYTES, Call, no_route
from keyrun.cache.catalog import Protocol, Route
from keyrun.cache.core import Cache, Found
from keyrun.cache.gateway.wiring import Env, Gateway
from keyrun.cache.reading import read
from keyrun.model.ids import digest_of
from keyrun.model.units import MIB

PROTOCOL = "bazel"
EMPTY = f"cas/{digest_of(b'')}"
"""It counts as present without ever being sent."""
MAX_MESSAGE = 64 * MIB

_PATH = re.compile(r"(?:.*/)?((?:ac|cas)/[0-9a-f]{64})")


async def serve(call: Call, cache: Cache, path: str) -> None:
    if not (match := _PATH.fullmatch(path)):
        raise no_route()
    if call.method == "PUT":
        await cache.put(PROTOCOL, match[1], call.chunks(cache.max_entry))
        await call.answer(200)
    elif match[1] == EMPTY:
        await call.answer(200, headers=BYTES)
    elif call.method == "GET" and match[1].startswith("ac/"):
        found = await action_result(cache, match[1])
        await (call.restore(cache, found) if found else call.answer(404))
    else:
        await read(call, cache, PROTOCOL, match[1])


async def action_result(cache: Cache, key: str) -> Found | None:
    """Only while all its outputs are there too: Bazel fetches most of them much later, or never."""
    found = await cache.open(PROTOCOL, key)
    if found and found.entry.size <= MAX_MESSAGE and await _is_whole(cache, await found.read(MAX_MESSAGE)):
        return found
    cache.missed(PROTOCOL)
    return None


async def _is_whole(cache: Cache, data: bytes) -> bool:
    from buildgrid.common.protos.build.bazel.remote.execution.v2.remote_execution_pb2 import ActionResult, Tree
    from google.protobuf.message import DecodeError

    try:
        result = ActionResult.FromString(data)
        digests = [result.stdout_digest, result.stderr_digest, *(file.digest for file in result.output_files)]
        for folder in result.output_directories:
            if not folder.tree_digest.size_bytes:
                continue
            listing = await cache.open(PROTOCOL, f"cas/{folder.tree_digest.hash}")
            if not listing or listing.entry.size > MAX_MESSAGE:
                return False
            tree = Tree.FromString(await listing.read(MAX_MESSAGE))
            digests += (file.digest for each in (tree.root, *tree.children) for file in each.files)
    except DecodeError:
        return True  # ccache's "bazel" layout keeps its own format there
    keys = {f"cas/{digest.hash}" for digest in digests if digest.size_bytes}
    return not keys or len(await cache.find(PROTOCOL, sorted(keys))) == len(keys)


def bazel(gateway: Gateway) -> Env:
    return {
        "BAZELRC": ",".join(
            filter(None, [os.environ.get("BAZELRC"), gateway.write("bazelrc", bazel_settings(gateway))])
        )
    }


def bazel_settings(gateway: Gateway) -> str:
    cache = f"grpc://127.0.0.1:{gateway.grpc_port}" if gateway.grpc_port else f"http://{gateway.address}/cache/bazel"
    flags = (
        f"--remote_cache={cache} --remote_header='authorization=Bearer {gateway.token}' --noremote_cache_compression"
    )
    return f"build {flags}\n"


PROTOCOLS = [Protocol(PROTOCOL, [Route("/cache/bazel/", serve)], [bazel], named_by_content=("cas/",))]
