"""Pointing a fresh sandbox's tools at its gate, for the network and for the cache."""

import json

from keyrun.cache.catalog import declared
from keyrun.cache.gateway import package_wiring, wiring
from keyrun.cache.gateway.wiring import Env, Gateway
from keyrun.cache.protocols import bazel, gradle, oci
from keyrun.model import contract

OWN, HOME, WORK = (f"{contract.WORKSPACE}/{name}" for name in ("_keyrun", "_home", "_work"))


def wire(gateway: Gateway, certificates: str) -> Env:
    """The gateway's folder is the sandbox's workspace."""
    host, _, port = gateway.address.partition(":")
    proxy, direct = f"http://{gateway.address}", ",".join(dict.fromkeys(["localhost", "127.0.0.1", "::1", host]))
    proxies = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": direct}
    java = " ".join(f"-D{scheme}.proxyHost={host} -D{scheme}.proxyPort={port}" for scheme in ("http", "https"))
    java += f" -Dhttp.nonProxyHosts={host if host != '127.0.0.1' else 'localhost'}"
    for_containers = {"httpProxy": proxy, "httpsProxy": proxy, "noProxy": direct}
    gateway.write("_home/.docker/config.json", json.dumps({"proxies": {"default": for_containers}}))
    gateway.write("_home/.gradle/init.d/keyrun.gradle", gradle.GRADLE_SCRIPT)
    gateway.write("_home/.bazelrc", bazel.bazel_settings(gateway))
    gateway.write("_home/.config/containers/registries.conf", oci.with_mirrors({}, gateway))
    env = proxies | {name.upper(): value for name, value in proxies.items()} | wiring.addresses(gateway)
    env |= {"KEYRUN_GATE": gateway.address, "NODE_USE_ENV_PROXY": "1", "NODE_OPTIONS": f"--require {OWN}/cache.cjs"}
    env |= {"GRADLE_OPTS": f"-Dorg.gradle.caching=true {java}", "MAVEN_OPTS": java}
    # Go wants files of the gateway's disk, and an older uv refuses a proxy of its own. So both get the warm disk.
    env |= {"GOCACHE": f"{WORK}/_cache/go-build", "UV_CACHE_DIR": f"{WORK}/_cache/uv", "UV_LINK_MODE": "copy"}
    for tool in (tool for protocol in declared().values() if protocol.wires_pools for tool in protocol.tools):
        env |= tool(gateway)
    del env["SCCACHE_SERVER_UDS"]
    return env | _package_managers(gateway, certificates)


def _package_managers(gateway: Gateway, certificates: str) -> Env:
    env: Env = {}
    proxy, authority = f"http://keyrun:{gateway.secret}@{gateway.address}", gateway.authority.decode()
    if go := gateway.upstream("go"):
        env["GOPROXY"] = f"{gateway.url}/cache/go|{go.url},direct"
    if gateway.upstream("npm"):
        gateway.write("_keyrun/authority.pem", authority)
        env |= package_wiring.npm_proxy(proxy) | {"NODE_EXTRA_CA_CERTS": f"{OWN}/authority.pem"}
    if gateway.upstream("pypi"):
        gateway.write("_keyrun/pip.pem", f"{certificates}\n{authority}")
        env |= package_wiring.pip_proxy(proxy) | {"PIP_CERT": f"{OWN}/pip.pem"}
    return env
