"""Bazel's remote cache over gRPC: the caching services of the Remote Execution API, and ByteStream."""

import logging
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import grpc
from buildgrid.common.protos.build.bazel.remote.execution.v2 import remote_execution_pb2 as api
from buildgrid.common.protos.google.bytestream import bytestream_pb2 as streams

from keyrun.cache.calls import token_in
from keyrun.cache.core import Cache, Found
from keyrun.cache.entries import bad_request
from keyrun.cache.incoming import at_once
from keyrun.cache.protocols.bazel import EMPTY, MAX_MESSAGE, PROTOCOL, action_result
from keyrun.model.errors import KeyrunError, MachineError, UsageError
from keyrun.model.units import MIB

Identify = Callable[[str], Awaitable[Cache]]

_MAX_BATCH = 3 * MIB
_RESOURCE = re.compile(r"(?:.*/)?blobs/([0-9a-f]{64})/(\d{1,18})(?:/.*)?")
_CODES = {
    "unauthorized": grpc.StatusCode.UNAUTHENTICATED,
    "forbidden": grpc.StatusCode.PERMISSION_DENIED,
    "unknown_entry": grpc.StatusCode.NOT_FOUND,
    "out_of_range": grpc.StatusCode.OUT_OF_RANGE,
    "too_large": grpc.StatusCode.FAILED_PRECONDITION,  # Bazel would retry RESOURCE_EXHAUSTED
}

_log = logging.getLogger(__name__)


@asynccontextmanager
async def listening(address: str, identify: Identify) -> AsyncIterator[int]:
    """Gives the port."""
    server = grpc.aio.server(options=[("grpc.max_receive_message_length", MAX_MESSAGE), ("grpc.so_reuseport", 0)])
    server.add_generic_rpc_handlers(_services(identify))
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise MachineError("cannot_listen", f"cannot listen on {address}", "Choose another grpc_listen.") from None
    await server.start()
    try:
        yield port
    finally:
        await server.stop(None)


def _services(identify: Identify) -> list[grpc.GenericRpcHandler]:
    @asynccontextmanager
    async def admitted(context: Any) -> AsyncIterator[Cache]:
        try:
            yield await identify(token_in(dict(context.invocation_metadata()).get("authorization", "")))
        except KeyrunError as error:
            await context.abort(_code_of(error), error.message)
        except Exception as error:
            _log.error("a request to the cache failed", exc_info=error)
            await context.abort(grpc.StatusCode.INTERNAL, f"the cache failed: {type(error).__name__}")

    def once(perform: Any, request: Any, make: Any = grpc.unary_unary_rpc_method_handler) -> Any:
        async def handle(sent: Any, context: Any) -> Any:
            async with admitted(context) as cache:
                return (await perform(cache, sent)).SerializeToString()

        return make(handle, request.FromString)

    def streamed(perform: Any, request: Any) -> Any:
        async def handle(sent: Any, context: Any) -> None:
            async with admitted(context) as cache:
                async for answer in perform(cache, sent):
                    await context.write(answer.SerializeToString())

        return grpc.unary_stream_rpc_method_handler(handle, request.FromString)

    package = "build.bazel.remote.execution.v2"
    services = {
        f"{package}.Capabilities": {"GetCapabilities": once(_capabilities, api.GetCapabilitiesRequest)},
        f"{package}.ActionCache": {
            "GetActionResult": once(_get_result, api.GetActionResultRequest),
            "UpdateActionResult": once(_update_result, api.UpdateActionResultRequest),
        },
        f"{package}.ContentAddressableStorage": {
            "FindMissingBlobs": once(_find_missing, api.FindMissingBlobsRequest),
            "BatchReadBlobs": once(_batch_read, api.BatchReadBlobsRequest),
            "BatchUpdateBlobs": once(_batch_update, api.BatchUpdateBlobsRequest),
            "GetTree": streamed(_get_tree, api.GetTreeRequest),
        },
        "google.bytestream.ByteStream": {
            "Read": streamed(_read, streams.ReadRequest),
            "Write": once(_write, streams.WriteRequest, grpc.stream_unary_rpc_method_handler),
            "QueryWriteStatus": once(_write_status, streams.QueryWriteStatusRequest),
        },
    }
    return [grpc.method_handlers_generic_handler(name, methods) for name, methods in services.items()]


async def _capabilities(cache: Cache, _: object) -> api.ServerCapabilities:
    answer = api.ServerCapabilities()
    offered = answer.cache_capabilities
    # Releases of the stubs differ in whether this field's name is a plural.
    getattr(offered, offered.DESCRIPTOR.fields_by_number[1].name).append(api.DigestFunction.SHA256)
    offered.action_cache_update_capabilities.update_enabled = cache.may_write
    offered.max_batch_total_size_bytes = _MAX_BATCH
    offered.symlink_absolute_path_strategy = api.SymlinkAbsolutePathStrategy.ALLOWED
    answer.low_api_version.major = answer.high_api_version.major = 2
    answer.high_api_version.minor = 3
    return answer


async def _get_result(cache: Cache, sent: api.GetActionResultRequest) -> api.ActionResult:
    started = time.monotonic()
    if not (found := await action_result(cache, _key("ac", sent.action_digest.hash))):
        raise _missing()
    return api.ActionResult.FromString(await _whole(cache, found, started))


async def _update_result(cache: Cache, sent: api.UpdateActionResultRequest) -> api.ActionResult:
    await cache.put(PROTOCOL, _key("ac", sent.action_digest.hash), at_once(sent.action_result.SerializeToString()))
    return sent.action_result


async def _find_missing(cache: Cache, sent: api.FindMissingBlobsRequest) -> api.FindMissingBlobsResponse:
    keys = [_key("cas", digest.hash) for digest in sent.blob_digests]
    present = {EMPTY, *await cache.find(PROTOCOL, keys)}
    missing = [digest for digest, key in zip(sent.blob_digests, keys, strict=True) if key not in present]
    return api.FindMissingBlobsResponse(missing_blob_digests=missing)


async def _batch_read(cache: Cache, sent: api.BatchReadBlobsRequest) -> api.BatchReadBlobsResponse:
    if sum(abs(digest.size_bytes) for digest in sent.digests) > _MAX_BATCH:
        raise bad_request("the batch is larger than the capabilities allow")
    answer = api.BatchReadBlobsResponse()
    for digest in sent.digests:
        one = answer.responses.add(digest=digest)
        try:
            one.data = await _blob(cache, digest)
        except UsageError as error:
            one.status.code, one.status.message = _code_of(error).value[0], error.message
    return answer


async def _batch_update(cache: Cache, sent: api.BatchUpdateBlobsRequest) -> api.BatchUpdateBlobsResponse:
    answer = api.BatchUpdateBlobsResponse()
    for request in sent.requests:
        one = answer.responses.add(digest=request.digest)
        try:
            await cache.put(PROTOCOL, _key("cas", request.digest.hash), at_once(request.data))
        except UsageError as error:
            one.status.code, one.status.message = _code_of(error).value[0], error.message
    return answer


async def _get_tree(cache: Cache, sent: api.GetTreeRequest) -> AsyncIterator[api.GetTreeResponse]:
    waiting, seen = [sent.root_digest], {sent.root_digest.hash}
    while waiting:
        try:
            folder = api.Directory.FromString(await _blob(cache, digest := waiting.pop()))
        except UsageError:
            if digest.hash == sent.root_digest.hash:
                raise
            continue  # the API asks for the part that is there
        new = {each.digest.hash: each.digest for each in folder.directories if each.digest.hash not in seen}
        seen.update(new)
        waiting += new.values()
        yield api.GetTreeResponse(directories=[folder])


async def _read(cache: Cache, sent: streams.ReadRequest) -> AsyncIterator[streams.ReadResponse]:
    started, (key, size) = time.monotonic(), _named(sent.resource_name)
    if not 0 <= sent.read_offset <= size or sent.read_limit < 0:
        raise UsageError("out_of_range", "the range lies outside the blob", "Ask for a part of it.")
    if key != EMPTY:
        found, length = await _opened(cache, key, size), min(size - sent.read_offset, sent.read_limit or size)
        async for chunk in found.chunks(sent.read_offset, length):
            yield streams.ReadResponse(data=chunk)
        cache.restored(found, length, time.monotonic() - started)


async def _write(cache: Cache, sent: AsyncIterator[streams.WriteRequest]) -> streams.WriteResponse:
    if (first := await anext(sent, None)) is None or first.write_offset:
        raise bad_request("a write starts at the first byte")
    key, size = _named(first.resource_name)

    async def chunks() -> AsyncIterator[bytes]:
        written = len(first.data)
        yield first.data
        async for piece in sent:
            written += len(piece.data)
            yield piece.data
        if written != size:
            raise bad_request("the blob is not of the size that its name gives")

    await cache.put(PROTOCOL, key, chunks())
    return streams.WriteResponse(committed_size=size)


async def _write_status(cache: Cache, sent: streams.QueryWriteStatusRequest) -> streams.QueryWriteStatusResponse:
    """Nothing of a broken write is kept, so it starts over."""
    key, size = _named(sent.resource_name)
    is_there = bool(await cache.find(PROTOCOL, [key]))
    return streams.QueryWriteStatusResponse(committed_size=size * is_there, complete=is_there)


async def _blob(cache: Cache, digest: api.Digest) -> bytes:
    started, key = time.monotonic(), _key("cas", digest.hash)
    return b"" if key == EMPTY else await _whole(cache, await _opened(cache, key, digest.size_bytes), started)


async def _opened(cache: Cache, key: str, size: int) -> Found:
    if (found := await cache.open(PROTOCOL, key)) and found.entry.size == size:
        return found
    cache.missed(PROTOCOL)
    raise _missing()


async def _whole(cache: Cache, found: Found, started: float) -> bytes:
    data = await found.read(MAX_MESSAGE)
    cache.restored(found, len(data), time.monotonic() - started)
    return data


def _key(kind: str, digest: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", digest):
        raise bad_request("digests are SHA-256")
    return f"{kind}/{digest}"


def _named(resource: str) -> tuple[str, int]:
    if not (match := _RESOURCE.fullmatch(resource)):
        raise bad_request("a resource ends in blobs/SHA256/SIZE")
    return f"cas/{match[1]}", int(match[2])


def _missing() -> UsageError:
    return UsageError("unknown_entry", "it is not in the cache", "It is a miss.")


def _code_of(error: KeyrunError) -> grpc.StatusCode:
    fallback = grpc.StatusCode.UNAVAILABLE if isinstance(error, MachineError) else grpc.StatusCode.INVALID_ARGUMENT
    return _CODES.get(error.code, fallback)
