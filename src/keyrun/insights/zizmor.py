"""zizmor's findings in workflow files. It runs offline, and gets no credential."""

import base64
import codecs
import json
import os
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from typing import Any

from keyrun.insights.exposure import Finding
from keyrun.insights.records import WorkflowFile
from keyrun.insights.values import Gap
from keyrun.workflows.workflow import FOLDER

_OPTIONS = ("--offline", "--no-config", "--strict-collection", "--no-exit-codes", "--quiet", "--format=json-v1")
_TIMEOUT_S = 120
_SEVERITIES = ("high", "medium", "low")


def lint(files: Sequence[WorkflowFile], repo: str) -> tuple[list[Finding], list[Gap]]:
    folders = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", sysconfig.get_preferred_scheme("user"))]
    if not files:
        return [], []
    if not (zizmor := shutil.which("zizmor", path=os.pathsep.join([*folders, os.environ.get("PATH", "")]))):
        return [], [Gap("not_linted", "zizmor is not installed beside keyrun", repo)]
    with tempfile.TemporaryDirectory() as folder:
        os.makedirs(f"{folder}/{FOLDER}")
        for file in files:
            with open(f"{folder}/{file.path}", "wb") as stream:
                stream.write(base64.b64decode(file.base64).removeprefix(codecs.BOM_UTF8))  # which it cannot read
        paths = [file.path for file in files]
        if (together := _run(zizmor, folder, paths)) is not None:
            return [_finding(each, repo) for each in together], []
        # One file that it cannot read must not hide the others' findings.
        alone = {path: _run(zizmor, folder, [path]) for path in paths}
    gaps = [Gap("not_linted", f"zizmor cannot read {path}", repo) for path, found in alone.items() if found is None]
    return [_finding(each, repo) for found in alone.values() for each in found or ()], gaps


def _run(zizmor: str, folder: str, paths: Sequence[str]) -> list[Any] | None:
    try:
        command, env = [zizmor, *_OPTIONS, *paths], {"HOME": folder}
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, timeout=_TIMEOUT_S, check=True)
        return [each for each in json.loads(done.stdout) if not each.get("ignored")]
    except (subprocess.SubprocessError, OSError, ValueError):
        return None


def _finding(found: Any, repo: str) -> Finding:
    place = next((each for each in found["locations"] if each["symbolic"]["kind"] == "Primary"), found["locations"][0])
    severity, path = found["determinations"]["severity"].lower(), place["symbolic"]["key"]["Local"]["verbatim_path"]
    return Finding(
        f"zizmor:{found['ident']}", severity if severity in _SEVERITIES else "informational",
        f"{found['desc']}: {place['symbolic']['annotation']}", repo, path,
        place["concrete"]["location"]["start_point"]["row"] + 1, found["url"],
    )  # fmt: skip
