"""Gradle's HTTP build cache."""

import os
import re
from contextlib import suppress

from keyrun.cache.calls import Call, no_route
from keyrun.cache.catalog import Protocol, Route
from keyrun.cache.core import Cache
from keyrun.cache.gateway.wiring import Env, Gateway
from keyrun.cache.reading import read
from keyrun.egress.settings.common import home, read_text
from keyrun.model.errors import UsageError
from keyrun.model.ids import digest_of
from keyrun.store.folders import write_atomically

_KEY = re.compile(r"[\w.-]{1,200}", re.ASCII)
GRADLE_SCRIPT = """\
def address = System.getenv('KEYRUN_CACHE_URL')
if (address) {
    gradle.settingsEvaluated { settings ->
        settings.buildCache.remote(HttpBuildCache) { cache ->
            cache.url = address + '/cache/gradle/'
            cache.allowInsecureProtocol = true
            cache.push = true
            cache.enabled = true
        }
    }
}
"""


async def serve(call: Call, cache: Cache, path: str) -> None:
    if not _KEY.fullmatch(path):
        raise no_route()
    if call.method != "PUT":
        return await read(call, cache, "gradle", path)
    try:
        await cache.put("gradle", path, call.chunks(cache.max_entry))
    except UsageError as error:
        if error.code not in ("forbidden", "too_large"):
            raise
        # After one refusal, Gradle would not even read for the rest of the build.
        return await call.answer(200, f"discarded: {error.message}\n".encode(), {"content-type": "text/plain"})
    return await call.answer(200)


def gradle(gateway: Gateway) -> Env:
    """Only its home can give Gradle an init script unasked. So it gets another, of links to all that is in its own.

    That one lasts, because daemons and Gradle's caches remember paths in it."""
    own = os.path.join(gateway.workdir, os.environ.get("GRADLE_USER_HOME") or home(".gradle"))
    if os.path.dirname(own) == (homes := os.path.join(gateway.state, "gradle")):
        return {}
    other = os.path.join(homes, digest_of(os.fsencode(own))[:16])
    for folder in ("", "init.d"):
        os.makedirs(linked := os.path.join(other, folder), exist_ok=True)
        for name in os.listdir(linked):
            if not os.path.exists(stale := os.path.join(linked, name)):
                with suppress(FileNotFoundError):
                    os.unlink(stale)
        with suppress(FileNotFoundError, NotADirectoryError):
            for name in set(os.listdir(os.path.join(own, folder))) - {"init.d"}:
                with suppress(FileExistsError):
                    os.symlink(os.path.join(own, folder, name), os.path.join(linked, name))
    if read_text(script := os.path.join(other, "init.d/keyrun.gradle")) != GRADLE_SCRIPT:
        write_atomically(script, GRADLE_SCRIPT.encode())
    # As a property, which --no-build-cache still overrides.
    return {
        "GRADLE_USER_HOME": other,
        "GRADLE_OPTS": f"-Dorg.gradle.caching=true {os.environ.get('GRADLE_OPTS', '')}".strip(),
    }


PROTOCOLS = [Protocol("gradle", [Route("/cache/gradle/", serve)], [gradle])]
