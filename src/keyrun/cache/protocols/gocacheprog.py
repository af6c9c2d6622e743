"""GOCACHEPROG: lines of JSON from the go command, which reads each entry from a file on this machine."""

import asyncio
import json
import os
import sys
import time
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

from keyrun.cache.catalog import Protocol
from keyrun.cache.core import Cache
from keyrun.cache.gateway.wiring import Env, Gateway
from keyrun.model.errors import KeyrunError

PROTOCOL = "gocache"

_PIECE = 4 << 16
"""Of base64, and so a multiple of four."""
GO_SOCKET = "go"


async def converse(
    cache: Cache, fallback: Callable[[], str | None], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    """Its cache must serve its own writes, and keep each file for as long as go runs.

    `fallback` names a cache in go's own format, whenever that should answer what this one lacks."""

    def say(answer: dict[str, Any]) -> None:
        writer.write(json.dumps(answer).encode() + b"\n")

    async def get(number: int, key: str) -> None:
        started = time.monotonic()
        with suppress(KeyrunError, OSError, KeyError, ValueError, OverflowError):
            if found := await cache.open(PROTOCOL, key):
                kept = found.entry.header_values
                hit = _hit(kept["output"], found.entry.size, int(kept["time"]), found.path)
                cache.restored(found, found.entry.size, time.monotonic() - started)
                return say({"ID": number, **hit})
        cache.missed(PROTOCOL)
        return say({"ID": number, **(((folder := fallback()) and _from_go(folder, key)) or {"Miss": True})})

    async def put(request: dict[str, Any], key: str) -> None:
        body = _body(reader, request.get("BodySize", 0))
        try:
            # Before Go 1.24 it had another name.
            output = b64decode(request.get("OutputID") or request["ObjectID"]).hex()
            await cache.put(PROTOCOL, key, body, {"output": output, "time": str(time.time_ns())})
            found = await cache.open(PROTOCOL, key)
            say({"ID": request["ID"]} | ({"DiskPath": found.path} if found else {"Err": "it could not be stored"}))
        except (KeyrunError, OSError) as error:
            say({"ID": request["ID"], "Err": str(error)})
        async for _ in body:
            pass

    say({"ID": 0, "KnownCommands": ["get", "put", "close"]})
    try:
        async with asyncio.TaskGroup() as gets:
            while line := await reader.readline():
                request = json.loads(line) if line.strip() else {}
                key = b64decode(request.get("ActionID") or "").hex()
                if request.get("Command") == "get":
                    gets.create_task(get(request["ID"], key))
                elif request.get("Command") == "put":
                    await put(request, key)
                elif request:
                    say({"ID": request["ID"]})
    except* (OSError, EOFError):
        pass  # go was killed
    finally:
        writer.close()


def _hit(output: str, size: int, put_at_ns: int, path: str) -> dict[str, Any]:
    """`go clean -testcache` goes by its time."""
    at = time.strftime(f"%Y-%m-%dT%H:%M:%S.{put_at_ns % 10**9:09}Z", time.gmtime(put_at_ns // 10**9))
    return {"OutputID": b64encode(bytes.fromhex(output)).decode(), "Size": size, "Time": at, "DiskPath": path}


def _from_go(folder: str, key: str) -> dict[str, Any] | None:
    with suppress(OSError, ValueError), open(f"{folder}/{key[:2]}/{key}-a") as action:
        version, named, output, size, put_at_ns = action.read(256).split()
        path = f"{folder}/{output[:2]}/{output}-d"
        if (version, named) == ("v1", key) and os.path.isfile(path) and os.path.getsize(path) == int(size):
            return _hit(output, int(size), int(put_at_ns), path)
    return None


async def _body(reader: asyncio.StreamReader, size: int) -> AsyncIterator[bytes]:
    """It is one JSON string, which may be too long to hold."""
    if size:
        await reader.readuntil(b'"')
        for start in range(0, length := (size + 2) // 3 * 4, _PIECE):
            yield b64decode(await reader.readexactly(min(_PIECE, length - start)))
        await reader.readexactly(1)


def gocache(gateway: Gateway) -> Env:
    if not gateway.has_session:
        return {}  # it would only lose its own cache on this disk
    relay = os.path.join(os.path.dirname(os.path.dirname(__file__)), "gateway", "go_relay.py")
    words = sys.executable, "-I", "-S", relay, os.path.join(gateway.folder, GO_SOCKET)
    return {"GOCACHEPROG": " ".join(f'"{word}"' if "'" in word else f"'{word}'" for word in words)}


PROTOCOLS = [Protocol(PROTOCOL, tools=[gocache], headers="output|time")]
