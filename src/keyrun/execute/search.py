"""Trying a failed task with more inputs, to find those that it lacks. Nothing is stored."""

import json
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from keyrun.diagnose import undeclared
from keyrun.diagnose.findings import Findings, decode, encode
from keyrun.diagnose.undeclared import Trial
from keyrun.execute.executor import Executor, Work
from keyrun.execute.terms import Terms
from keyrun.model.errors import Canceled
from keyrun.model.files import File
from keyrun.model.ids import canonical_json

MAX_TRIALS = 32


class Search(NamedTuple):
    failure: Findings
    spare: list[File]
    named: list[str]
    """Those of the spare files that the failure speaks of."""
    allowance_s: float

    def encode(self) -> bytes:
        return canonical_json([encode([self.failure]).decode(), *self[1:]])

    @staticmethod
    def decode(data: bytes) -> "Search":
        failure, spare, named, allowance_s = json.loads(data)
        return Search(decode(failure.encode())[0], [File(*file) for file in spare], named, allowance_s)


def lacking_inputs(executor: Executor, work: Work, search: Search, terms: Terms, cancel: threading.Event) -> list[str]:
    spare, recipe = {file.path: file for file in search.spare}, work.manifest.recipe
    deadline, trials = time.monotonic() + search.allowance_s, 0

    def attempt(paths: Sequence[str]) -> Trial | None:
        nonlocal trials
        trials += 1
        if trials > MAX_TRIALS or (left_s := deadline - time.monotonic()) <= 0:
            return None
        # The first leaves time for a second, which tells a slow task from one that hangs.
        seconds = left_s * (0.6 if trials == 1 else 1)
        hurried = recipe._replace(timeout_ms=min(recipe.timeout_ms, int(seconds * 1000) + 1))
        added = [spare[path] for path in paths]
        trial = executor.try_with(replace(work, manifest=work.manifest._replace(recipe=hurried)), added, terms)
        if cancel.is_set():
            raise Canceled
        return trial

    return undeclared.find(search.failure, list(spare), search.named, attempt)
