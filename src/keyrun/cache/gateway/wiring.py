"""Pointing build tools at the gateway, with variables and with files of our own."""

import os
import sys
import tomllib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import tomli_w

from keyrun.cache.values import Upstream
from keyrun.egress.settings.common import config_home, home, read_text
from keyrun.model.ids import digest_of
from keyrun.store.folders import write_atomically

Env = dict[str, str]

GO_SOCKET, SCCACHE_SOCKET = "go", "sccache"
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


class Gateway(NamedTuple):
    address: str
    secret: str
    token: str
    """Opens the same doors as the secret, for clients that send a header."""
    folder: str
    """Private, and gone when the command has ended."""
    state: str
    upstreams: Sequence[Upstream]
    workdir: str
    has_session: bool
    grpc_port: int | None = None
    proxy: str | None = None
    authority: bytes = b""

    @property
    def url(self) -> str:
        return f"http://{self.address}/{self.secret}"

    def write(self, name: str, text: str) -> str:
        os.makedirs(os.path.dirname(path := os.path.join(self.folder, name)), exist_ok=True)
        write_atomically(path, text.encode(errors="surrogateescape"))
        return path

    def upstream(self, protocol: str) -> Upstream | None:
        return next((each for each in self.upstreams if each.protocol == protocol), None)


class Unwired(Exception):
    """Why a tool is left as it is."""


def addresses(gateway: Gateway) -> Env:
    return {"KEYRUN_CACHE_URL": gateway.url, "KEYRUN_CACHE_REGISTRY": f"{gateway.address}/{gateway.secret}"}


def actions(gateway: Gateway) -> Env:
    root = f"http://{gateway.address}/"
    return {
        "ACTIONS_CACHE_URL": f"{root}cache/actions/",
        "ACTIONS_RESULTS_URL": root,
        "ACTIONS_RUNTIME_TOKEN": gateway.token,
    }


def turbo(gateway: Gateway) -> Env:
    return {"TURBO_API": f"http://{gateway.address}/cache/turbo", "TURBO_TOKEN": gateway.token, "TURBO_TEAM": "keyrun"}


def nx(gateway: Gateway) -> Env:
    name = "NX_SELF_HOSTED_REMOTE_CACHE_"
    return {f"{name}SERVER": f"http://{gateway.address}/cache/nx", f"{name}ACCESS_TOKEN": gateway.token}


def sccache(gateway: Gateway) -> Env:
    """With a daemon of its own: one that is running already keeps the settings that it started with."""
    if not gateway.has_session:
        return {}  # it would only lose its own cache on this disk
    webdav = {
        "SCCACHE_WEBDAV_ENDPOINT": f"http://{gateway.address}/cache/webdav",
        "SCCACHE_WEBDAV_TOKEN": gateway.token,
    }
    return webdav | {"SCCACHE_SERVER_UDS": os.path.join(gateway.folder, SCCACHE_SOCKET)}


def ccache(gateway: Gateway) -> Env:
    return {"CCACHE_REMOTE_STORAGE": f"http://{gateway.address}/cache/webdav|bearer-token={gateway.token}"}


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


def gocache(gateway: Gateway) -> Env:
    if not gateway.has_session:
        return {}  # it would only lose its own cache on this disk
    relay = os.path.join(os.path.dirname(__file__), "go_relay.py")
    words = sys.executable, "-I", "-S", relay, os.path.join(gateway.folder, GO_SOCKET)
    return {"GOCACHEPROG": " ".join(f'"{word}"' if "'" in word else f"'{word}'" for word in words)}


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


def containers(gateway: Gateway) -> Env:
    """For buildah and podman. They turn to the registry itself if its mirror fails."""
    paths = (
        os.environ.get("CONTAINERS_REGISTRIES_CONF"),
        config_home("containers/registries.conf"),
        "/etc/containers/registries.conf",
    )
    try:
        settings = tomllib.loads(next((read_text(path) for path in paths if path and os.path.exists(path)), ""))
        if "registries" in settings:
            raise Unwired("registries.conf is in its first format, which has no mirrors")
        text = with_mirrors(settings, gateway)
    except (tomllib.TOMLDecodeError, AttributeError, TypeError):
        raise Unwired("registries.conf cannot be read") from None
    return {"CONTAINERS_REGISTRIES_CONF": gateway.write("registries.conf", text)}


def with_mirrors(settings: dict[str, Any], gateway: Gateway) -> str:
    listed = settings.setdefault("registry", [])
    for name in (each.name for each in gateway.upstreams if each.name):
        if not (known := next((each for each in listed if each.get("prefix", each.get("location")) == name), None)):
            listed.append(known := {"location": name})
        known["mirror"] = [
            {"location": f"{gateway.address}/{gateway.secret}/{name}", "insecure": True},
            *known.get("mirror", []),
        ]
    listed.append({"location": gateway.address, "insecure": True})
    return tomli_w.dumps(settings)


BUILD_TOOLS: dict[str, Callable[[Gateway], Env]] = {
    wire.__name__: wire for wire in (actions, bazel, ccache, containers, gocache, gradle, nx, sccache, turbo)
}
