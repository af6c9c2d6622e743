"""Pointing package managers at the gateway. Each gets a proxy setting of its own, and no other program does."""

import os
import re
import ssl
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from urllib.request import getproxies_environment

import certifi

from keyrun.cache.gateway.wiring import Env, Gateway, Unwired, Wire
from keyrun.egress.settings.common import config_home, read_text, system_configs
from keyrun.egress.settings.go import go_options, proxies
from keyrun.egress.settings.npm import npm_options
from keyrun.egress.settings.python import pip_options

_PATIENCE_S = 3600
"""A large file's first byte comes only when the gateway has checked its last."""
_FIRST_UV = (0, 9, 23)
"""An older one refuses a uv.toml that names a proxy."""
_UV_PROXY = re.compile(r"(?m)^\s*https?-proxy\s*=")


def go(gateway: Gateway) -> Env:
    """After "|", go asks the next proxy whatever went wrong."""
    if not (upstream := gateway.upstream("go")):
        return {}
    own = go_options().get("GOPROXY") or _said("go", "env", "GOPROXY")
    if [proxy.registry.url for proxy in proxies(own)[:1]] != [upstream.url] or own.startswith("file:"):
        return {}
    return {"GOPROXY": f"{gateway.url}/cache/go|{own}"}


def npm(gateway: Gateway) -> Env:
    """pnpm too."""
    if not (upstream := gateway.upstream("npm")) or not (proxy := _proxy(gateway)):
        return {}
    options = npm_options(*reversed(list(_above(gateway, ".npmrc"))))
    if any(
        name.replace("_", "-") in ("proxy", "https-proxy", "ca", "ca[]") and value for name, value in options.items()
    ):
        raise Unwired("it has a proxy or an authority of its own in .npmrc")
    env = npm_proxy(proxy)
    if upstream.url.startswith("https:"):
        env["NODE_EXTRA_CA_CERTS"] = _bundle(gateway, "node.pem", extra := os.environ.get("NODE_EXTRA_CA_CERTS"))
        if options.get("cafile"):  # with which npm looks at no other authority
            env["npm_config_cafile"] = _bundle(gateway, "npm.pem", options["cafile"], extra)
    return env


def pip(gateway: Gateway) -> Env:
    if not (upstream := gateway.upstream("pypi")) or not (proxy := _proxy(gateway)):
        return {}
    if (options := pip_options()).get("proxy"):
        raise Unwired("it has a proxy of its own")
    env = pip_proxy(proxy)
    if upstream.url.startswith("https:"):
        # Some releases prefer these to PIP_CERT.
        overriding = [name for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE") if os.environ.get(name)]
        env |= {name: _bundle(gateway, f"{name}.pem", os.environ[name]) for name in overriding}
        own = [path for path in (options.get("cert"), *map(os.environ.get, overriding)) if path]
        env["PIP_CERT"] = _bundle(gateway, "pip.pem", *(own or _usual_authorities()))
    return env


def uv(gateway: Gateway) -> Env:
    """It has no variable for a proxy of its own. It merges the first uv.toml of the system's with the user's."""
    if not (upstream := gateway.upstream("pypi")) or not (proxy := _proxy(gateway)):
        return {}
    if not (version := tuple(map(int, re.findall(r"\d+", _said("uv", "--version"))[:3]))):
        return {}
    if version < _FIRST_UV:
        raise Unwired("that takes uv 0.9.23 or later")
    system = next(filter(None, map(read_text, (*system_configs("uv/uv.toml"), "/etc/uv/uv.toml"))), "")
    if _UV_PROXY.search(f"{system}\n{read_text(config_home('uv/uv.toml'))}"):
        raise Unwired("it has a proxy of its own")
    gateway.write("config/uv/uv.toml", f'http-proxy = "{proxy}"\nhttps-proxy = "{proxy}"\n{system}')
    env = {"XDG_CONFIG_DIRS": f"{gateway.folder}/config:{os.environ.get('XDG_CONFIG_DIRS') or '/etc/xdg'}"}
    env["UV_HTTP_TIMEOUT"] = str(_PATIENCE_S)
    if upstream.url.startswith("https:"):
        own = os.environ.get("SSL_CERT_FILE")
        env["SSL_CERT_FILE"] = _bundle(gateway, "uv.pem", *([own] if own else _usual_authorities()))
    return env


PACKAGE_MANAGERS: dict[str, Wire] = {wire.__name__: wire for wire in (go, npm, pip, uv)}


def npm_proxy(proxy: str) -> Env:
    settings = {"proxy": proxy, "https_proxy": proxy, "fetch_timeout": str(_PATIENCE_S * 1000)}
    return {f"{tool}_config_{name}": value for tool in ("npm", "pnpm") for name, value in settings.items()}


def pip_proxy(proxy: str) -> Env:
    return {"PIP_PROXY": proxy, "PIP_TIMEOUT": str(_PATIENCE_S)}


def _proxy(gateway: Gateway) -> str | None:
    own = [url for scheme, url in getproxies_environment().items() if scheme in ("http", "https", "all")]
    if any("://" in url and not url.startswith("http://") for url in own):
        raise Unwired("this machine's proxy is not a plain HTTP proxy")
    return gateway.proxy


def _above(gateway: Gateway, name: str) -> Iterator[str]:
    folder = gateway.workdir
    while True:
        yield os.path.join(folder, name)
        if folder == (folder := os.path.dirname(folder)):
            return


def _usual_authorities() -> list[str | None]:
    return [ssl.get_default_verify_paths().cafile, certifi.where()]


def _bundle(gateway: Gateway, name: str, *paths: str | None) -> str:
    """What the tool trusted before, and the gateway's authority, whose key is never written down."""
    own = (read_text(os.path.join(gateway.workdir, os.path.expanduser(path))) for path in paths if path)
    return gateway.write(name, "\n".join([*own, gateway.authority.decode()]))


def _said(*command: str) -> str:
    with suppress(OSError, subprocess.TimeoutExpired):
        env = os.environ | {"GOTOOLCHAIN": "local"}
        done = subprocess.run(command, env=env, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, timeout=10)
        return done.stdout.decode(errors="replace").strip()
    return ""
