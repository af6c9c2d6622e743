"""The packages that keyrun itself asks for: the base root and its helper programs.

They are pinned in builtin.lock. To renew it, run `python -m keyrun.toolchains.builtin`; new root
packages change the keys of every repository that has no lock of its own.
"""

import os
import threading
from functools import cache

from keyrun.model.environment import CONDA_SUBDIRS, Package
from keyrun.model.observer import Observer
from keyrun.toolchains import lock

HELPERS = ("bubblewrap", "skopeo")

_PATH = os.path.join(os.path.dirname(__file__), "builtin.lock")
_ROOT_TOOLS = (
    "bash ca-certificates coreutils diffutils findutils gawk grep gzip less libgcc libstdcxx sed tar tzdata which"
)


def toolchains_for(request: str, platform: str) -> list[str]:
    if request == lock.ROOT:
        return [*_ROOT_TOOLS.split(), f"sysroot_{CONDA_SUBDIRS[platform]}@2.28"]
    return request.split()


def pinned(request: str, platform: str) -> tuple[Package, ...] | None:
    return _pins().pins.get((platform, request))


@cache
def _pins() -> lock.Lock:
    with open(_PATH, "rb") as stream:
        return lock.parse(stream.read())


def _renew() -> None:
    from keyrun.store.settings import read_settings
    from keyrun.toolchains.conda import Conda
    from keyrun.toolchains.host import host_platform

    platform = host_platform()
    conda = Conda(read_settings().cache, Observer(), threading.Event())
    pins = dict(_pins().pins)
    for request in (lock.ROOT, *HELPERS):
        pins[platform, request] = conda.solve(toolchains_for(request, platform), platform)
    with open(_PATH, "w") as stream:
        stream.write(lock.render(lock.Lock(_pins().platform, pins)))


if __name__ == "__main__":
    _renew()
