"""Environment markers and version ranges, judged for the machines that tasks run on."""

import functools
import re

from packaging.markers import Marker
from packaging.specifiers import SpecifierSet

MACHINES = ("x86_64", "aarch64")

_LINUX = {
    "implementation_name": "cpython",
    "os_name": "posix",
    "platform_python_implementation": "CPython",
    "platform_release": "6.0",
    "platform_system": "Linux",
    "platform_version": "",
    "sys_platform": "linux",
}
_EXTRA = re.compile(r"""extra\s*(==|!=)\s*["'][^"']*["']""")


@functools.cache
def holds(marker: str, python: str, machine: str) -> bool:
    """`python` is such as "3.13" or "3.13.2". What cannot be judged holds, as does any test for an extra."""
    if not marker:
        return True
    full = latest_patch(python)
    versions = {"python_version": full.rpartition(".")[0], "python_full_version": full, "implementation_version": full}
    plain = _EXTRA.sub('os_name == "posix"', marker)
    try:
        return Marker(plain).evaluate(_LINUX | versions | {"platform_machine": machine})
    except (KeyError, ValueError):
        return True


@functools.cache
def is_for_other_systems(marker: str) -> bool:
    if not re.search(r"sys_platform|os_name|platform_system", marker) or "platform_release" in marker:
        return False
    pythons = [f"3.{minor}{patch}" for minor in range(7, 20) for patch in (".0", "")]
    return not any(holds(marker, python, machine) for python in pythons for machine in MACHINES)


@functools.cache
def allows(versions: str, version: str) -> bool:
    """`versions` are specifiers, with `||` between alternatives. What cannot be judged is allowed."""
    try:
        return any(SpecifierSet(part).contains(version, prereleases=True) for part in versions.split("||"))
    except ValueError:
        return True


def latest_patch(python: str) -> str:
    return python if python.count(".") > 1 else f"{python}.99"
