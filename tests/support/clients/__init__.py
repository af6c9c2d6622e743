"""Real build tools, each with a tiny project that takes the address of its cache from the environment alone.

client = CLIENTS["turbo"](tmp_path / "turbo")
assert not client.build(prefix, env).restored
assert client.build(prefix, env).restored
"""

from tests.support.clients.actions import ActionsV1, ActionsV2
from tests.support.clients.bazel import Bazel
from tests.support.clients.buildah import Buildah
from tests.support.clients.compilers import Ccache, Sccache
from tests.support.clients.go import Go
from tests.support.clients.gradle import Gradle
from tests.support.clients.install import download, find_toolchains, is_installed, program, versions
from tests.support.clients.monorepos import Nx, Turbo

__all__ = ["CLIENTS", "download", "find_toolchains", "is_installed", "program", "versions"]

CLIENTS = {
    "actions-v1": ActionsV1,
    "actions-v2": ActionsV2,
    "turbo": Turbo,
    "nx": Nx,
    "sccache": Sccache,
    "ccache": Ccache,
    "gradle": Gradle,
    "bazel": Bazel,
    "gocacheprog": Go,
    "buildah": Buildah,
}
