"""A server whose upstreams are on loopback: registries for packages, and a real one for images."""

import json
import subprocess
from contextlib import ExitStack, contextmanager

from keyrun.egress.authority import Authority
from tests.support.prepare import PROGRAMS
from tests.support.registries import GoProxy, Npm, Pypi
from tests.support.services import answers, free_port, running
from tests.support.site import Site

IMAGES = "images.example.test"


@contextmanager
def mirroring(folder, settings=None, **cache):
    """npm's and PyPI's are behind TLS, as real ones are. `site.client_env` points a client at them."""
    authority, crane, address = Authority(), json.loads(PROGRAMS.read_text())["crane"], f"127.0.0.1:{free_port()}"
    (trusted := folder / "authority.pem").write_bytes(authority.certificate)
    with ExitStack() as stack:
        npm, pypi = (stack.enter_context(kind(authority.context("localhost"))) for kind in (Npm, Pypi))
        for each in (npm, pypi):
            each.url = each.url.replace("127.0.0.1", "localhost")
        go, env = stack.enter_context(GoProxy()), {"HOME": str(folder), "PATH": "/usr/bin:/bin"}
        serve = [crane, "registry", "serve", "--address", address]
        stack.enter_context(running(serve, env, folder / "crane.log", lambda: answers(f"http://{address}/v2/")))
        client_env = dict.fromkeys(("npm_config_registry", "pnpm_config_registry"), f"{npm.url}/")
        client_env |= dict.fromkeys(("PIP_INDEX_URL", "UV_DEFAULT_INDEX"), f"{pypi.url}/simple/")
        client_env |= dict.fromkeys(("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "PIP_CERT"), str(trusted))
        client_env |= {"GOPROXY": go.url, "GOSUMDB": "off"}
        cache |= {"grpc_listen": f"127.0.0.1:{free_port()}", "images": {IMAGES: f"http://{address}"}}
        site = stack.enter_context(
            Site(folder / "site", env=client_env, cache=cache, **settings or {"worker": {"enabled": False}})
        )
        site.npm, site.pypi, site.go, site.images, site.client_env = npm, pypi, go, address, client_env
        site.authority = authority
        site.crane = lambda *args: subprocess.check_output([crane, *map(str, args)], env=env, text=True).strip()
        yield site
