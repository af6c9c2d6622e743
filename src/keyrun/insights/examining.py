"""Fetching a job's evidence."""

import posixpath
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, partial

from keyrun.diagnose.sources import Sources
from keyrun.forge.actions import Actions
from keyrun.forge.actions_values import Annotation, Job
from keyrun.forge.http import Refused
from keyrun.forge.protocol import ForgeError
from keyrun.insights.evidence import Evidence, LogState, failed_steps, needs_log, worth_keeping
from keyrun.insights.job_logs import Reading, read_log
from keyrun.model import contract
from keyrun.model.ids import GitId
from keyrun.model.units import MIB

MAX_LOG = 256 * MIB

_SETTLED_AFTER_S = 600
"""Annotations and the log arrive a little after the job has ended."""
_MAX_MODULES = 20
_LIBRARY = re.compile(r"^[/<]|^\w+:|^\.\./|(?:^|/)(?:node_modules|site-packages|\.cargo)/")


class Examiner:
    """For one sync. Safe to share between threads. What was forbidden once is not asked for again."""

    def __init__(self, actions: Actions, name: str) -> None:
        self._actions = actions
        self._name = name.partition("/")[2]
        self._forbidden: set[str] = set()
        self._one_tree_at_a_time = threading.Lock()
        self._tree = lru_cache(2)(self._fetch_tree)
        self._file = lru_cache(2 * _MAX_MODULES)(actions.file)

    def examine(self, job: Job, commit: GitId, known: Evidence | None) -> tuple[Evidence, bool]:
        """With whether asking again would be of no use."""
        annotations, log, state, _ = known or Evidence()
        is_settled = time.time() - job.ended_at > _SETTLED_AFTER_S
        annotations = annotations or self._annotations(job)
        if log is None and state not in ("expired", "too_large"):
            log, state = self._log(job, commit) if needs_log(job, annotations) else (None, "unneeded")
        is_log_whole = state not in ("forbidden", "unavailable") and (is_settled or state != "missing")
        return Evidence(annotations, log, state), is_log_whole and annotations is not None and (
            is_settled or bool(annotations)
        )

    def _annotations(self, job: Job) -> tuple[Annotation, ...] | None:
        try:
            return None if "annotations" in self._forbidden else worth_keeping(self._actions.annotations(job))
        except Refused as refusal:
            if refusal.status == 401:
                raise
            if refusal.status == 403:
                self._forbidden.add("annotations")
            return None if refusal.status == 403 else ()

    def _log(self, job: Job, commit: GitId) -> tuple[Reading | None, LogState]:
        if "logs" in self._forbidden:
            return None, "forbidden"
        with tempfile.TemporaryFile() as log:
            try:
                if not self._actions.download_log(job, log, MAX_LOG):
                    return None, "too_large"
            except Refused as refusal:
                if refusal.status == 401:
                    raise
                if refusal.status == 403:
                    self._forbidden.add("logs")
                    return None, "forbidden"
                return None, "expired" if refusal.status == 410 else "missing"
            except ForgeError as error:
                if error.code != "forge_unavailable":
                    raise
                return None, "unavailable"
            sources = _SourcesOnGitHub(partial(self._paths, commit), partial(self._read, commit))
            return read_log(log, failed_steps(job), self._name, sources), "read"

    def _paths(self, commit: GitId) -> list[str] | None:
        with self._one_tree_at_a_time:
            return self._tree(commit)

    def _fetch_tree(self, commit: GitId) -> list[str] | None:
        try:
            return None if "trees" in self._forbidden else self._actions.paths(commit)
        except ForgeError as error:
            if error.code == "forge_rate_limited":
                raise
            if isinstance(error, Refused) and error.status == 403:
                self._forbidden.add("trees")
            return None

    def _read(self, commit: GitId, path: str) -> bytes:
        """Only go.mod files are asked for, each at the cost of a call."""
        with suppress(Refused):
            if sum(each.endswith("go.mod") for each in self._paths(commit) or ()) <= _MAX_MODULES:
                return self._file(path, commit)
        return b""


class _SourcesOnGitHub(Sources):
    """If GitHub does not list the commit's files, a path is taken as it was printed."""

    def __init__(self, paths: Callable[[], list[str] | None], read: Callable[[str], bytes]) -> None:
        def listed() -> Iterator[str]:
            yield from self._listing or ()

        super().__init__(listed(), "", read)
        self._list = paths

    def find(self, printed: str, near: str | None = None) -> str | None:
        printed = printed.replace("\\", "/")
        if self._listing is not None:
            return super().find(printed, near)
        path = posixpath.normpath(printed.removeprefix("file://")).removeprefix(f"{contract.WORKSPACE}/")
        return None if _LIBRARY.search(path) or "." not in path else path

    @cached_property
    def _listing(self) -> list[str] | None:
        return self._list()
