"""The variables and files that point a task's clients at the proxy."""

import json
from collections.abc import Mapping, Sequence

from keyrun.egress.addresses import HOST, PROXY
from keyrun.model import contract

CA_BUNDLE = f"{contract.OWN_FILES}/ca.pem"
CARGO_CONFIG = f"{contract.HOME}/.cargo/config.toml"

_PATIENCE_S = 3600
"""A large file's first byte comes only when the proxy has checked its last."""

_TRUST = (
    *("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS"),
    *("CARGO_HTTP_CAINFO", "GIT_SSL_CAINFO"),
)
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy", "YARN_HTTP_PROXY", "YARN_HTTPS_PROXY")
_NPM_REGISTRIES = (
    *("npm_config_registry", "pnpm_config_registry", "BUN_CONFIG_REGISTRY"),
    *("YARN_NPM_REGISTRY_SERVER", "COREPACK_NPM_REGISTRY"),
)


def environment(hosts: Sequence[str]) -> dict[str, str]:
    """uv keeps its usual index, which the proxy also answers for: with another, `uv lock --locked` fails."""
    own_services = "" if any(host.partition(":")[0] == "localhost" for host in hosts) else "localhost"
    return {
        **dict.fromkeys(_TRUST, CA_BUNDLE),
        **dict.fromkeys(_PROXIES, PROXY),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), own_services),
        **dict.fromkeys(_NPM_REGISTRIES, f"{PROXY}/npm"),
        **dict.fromkeys(("npm_config_fetch_timeout", "pnpm_config_fetch_timeout"), str(_PATIENCE_S * 1000)),
        "YARN_HTTP_TIMEOUT": str(_PATIENCE_S * 1000),
        **dict.fromkeys(("PIP_TIMEOUT", "UV_HTTP_TIMEOUT", "POETRY_REQUESTS_TIMEOUT"), str(_PATIENCE_S)),
        # An audit is a POST, and a look for a newer client would be a fetch that nothing pins.
        **dict.fromkeys(("npm_config_audit", "npm_config_update_notifier", "pnpm_config_update_notifier"), "false"),
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "YARN_ENABLE_TELEMETRY": "0",
        "PIP_INDEX_URL": f"{PROXY}/pypi/simple/",
        "GOPROXY": f"{PROXY}/go",
        "NODE_USE_ENV_PROXY": "1",
        "YARN_UNSAFE_HTTP_WHITELIST": HOST,
    }


def files(authority: bytes, cargo_registries: Mapping[str, str]) -> dict[str, bytes]:
    cargo = [
        '[source.crates-io]\nreplace-with = "keyrun"',
        f'[source.keyrun]\nregistry = "sparse+{PROXY}/crates/"',
        f'[source.keyrun-locked]\nregistry = "sparse+{PROXY}/crates-locked/"',
        f"[http]\ntimeout = {_PATIENCE_S}",
        *(
            f"[registries.{json.dumps(name)}]\nindex = {json.dumps(f'sparse+{url}')}"
            for name, url in sorted(cargo_registries.items())
        ),
    ]
    yarn = f'registry "{PROXY}/npm"\nnetwork-timeout {_PATIENCE_S * 1000}\ndisable-self-update-check true\n'
    return {
        CA_BUNDLE: authority,
        CARGO_CONFIG: ("\n\n".join(cargo) + "\n").encode(),
        f"{contract.HOME}/.yarnrc": yarn.encode(),
    }
