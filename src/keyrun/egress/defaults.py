"""The registries' usual addresses, which the clients in a task's own toolchain are asked for."""

import re
from contextlib import suppress
from typing import NamedTuple

from keyrun.egress.addresses import normalized

OFFLINE_SCRIPT = r"""
has() { command -v "$1" >/dev/null 2>&1 && echo "asked=$2"; }
has uv pypi && echo "uv=$(uv pip install --help 2>&1 | tr '\n' ' ')"
has python3 python && python3 -I -c '
import ensurepip, glob, sys
sys.path += glob.glob(ensurepip.__path__[0] + "/_bundled/pip-*.whl")
from pip._internal.models.index import PyPI
print("pypi=" + PyPI.simple_url, "pypi_files=https://" + PyPI.file_storage_domain, sep="\n")' 2>/dev/null
has npm npm && echo "npm=$(npm config get registry --no-update-notifier 2>/dev/null)"
has go go && echo "go=$(go env GOPROXY)" && echo "go_sums=$(go env GOSUMDB)"
"""
# It runs sealed, so cargo's attempt fails, and its error names the host.
SCRIPT = OFFLINE_SCRIPT
SCRIPT += r"""has cargo crates && echo "cargo=$(CARGO_NET_RETRY=0 cargo search keyrun 2>&1 | tr '\n' ' ')"
exit 0
"""


class Defaults(NamedTuple):
    """Empty where the task has no such client. An address ends in a slash."""

    pypi: str = ""
    pypi_files: str = ""
    npm: str = ""
    go: str = ""
    """A GOPROXY list."""
    go_sums: str = ""
    crates: str = ""


def parse(said: str) -> tuple[Defaults, bool]:
    """Also returns whether every client that should have answered did."""
    lines = re.findall(r"(?m)^(\w+)=(.+)$", said)
    answers = dict(lines)
    if match := re.search(r"by\s+default:\s+<(https://[^>\s]+)>", answers.get("uv", "")):
        answers.setdefault("pypi", match[1])
    if match := re.search(r"resolve host: ([\w.-]+)", answers.get("cargo", "")):
        answers["crates"] = f"https://{match[1]}"
    for field in ("pypi", "pypi_files", "npm", "crates"):
        if url := answers.pop(field, "").strip():
            with suppress(ValueError):
                answers[field] = normalized(url).rstrip("/") + "/"
    asked = {value for name, value in lines if name == "asked"} & set(Defaults._fields)
    return Defaults(*(answers.get(field, "").strip() for field in Defaults._fields)), asked <= answers.keys()
