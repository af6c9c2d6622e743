"""conda-forge packages: resolving requests to digests, and installing by digest."""

import itertools
import json
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any

from keyrun.model.environment import CONDA_SUBDIRS, Package
from keyrun.model.errors import DefinitionError, MachineError
from keyrun.model.observer import Observer
from keyrun.store.folders import make_state_folder, remove_tree
from keyrun.toolchains.helper import HelperFailed, run_helper

_MAX_CHOICES = 16


class Conda:
    def __init__(self, cache: str, observer: Observer, cancel: threading.Event) -> None:
        make_state_folder(cache)
        self._cache = os.path.join(cache, "conda")
        self._observer = observer
        self._cancel = cancel

    def solve(self, toolchains: Sequence[str], platform: str) -> tuple[Package, ...]:
        """Of NAME@A||B, version B is taken only if A cannot be had."""
        label = ", ".join(toolchains)
        choices = sorted(itertools.product(*map(_alternatives, toolchains)), key=lambda c: sum(n for n, _ in c))
        for choice in choices[:_MAX_CHOICES]:
            specs = [spec for _, spec in choice]
            answer = self._ask("resolve", label, {"specs": specs, "subdir": CONDA_SUBDIRS[platform]})
            if "unsolvable" not in answer:
                if choice != choices[0]:
                    self._observer.warning(f"conda-forge lacks the first choice of {label}; using {', '.join(specs)}")
                return tuple(Package(*package) for package in answer["packages"])
        raise DefinitionError(
            "unknown_toolchain",
            f"conda-forge cannot provide {label} for {platform}: {answer['unsolvable']}",
            "Check each name and version against conda-forge's package list.",
        )

    def install(self, label: str, packages: Sequence[Package], platform: str, folder: str, mounted_at: str) -> None:
        subdir = CONDA_SUBDIRS[platform]
        self._ask(
            "install", label, {"packages": packages, "subdir": subdir, "folder": folder, "mounted_at": mounted_at}
        )
        # These records hold this machine's paths and the mirror's address.
        remove_tree(os.path.join(folder, "conda-meta"))

    def _ask(self, verb: str, label: str, request: dict[str, Any]) -> dict[str, Any]:
        answer: dict[str, Any] = {}
        activity = f"{verb.removesuffix('e')}ing {label}"

        def on_line(line: bytes) -> None:
            answer.update(json.loads(line))
            self._observer.preparing(activity, *answer.get("progress", ()))

        argv = [sys.executable, "-P", "-m", "keyrun.toolchains.rattler_helper"]
        self._observer.preparing(activity)
        try:
            run_helper(argv, self._cancel, on_line, json.dumps(request | {"cache": self._cache}).encode())
        except HelperFailed as error:
            hint = "Check the network and free disk space. CONDA_CHANNEL_ALIAS names a mirror of conda-forge."
            raise MachineError("toolchain_unavailable", f"could not {verb} {label}: {error}", hint) from None
        finally:
            self._observer.prepared(activity)
        return answer


def _alternatives(toolchain: str) -> list[tuple[int, str]]:
    """Match specs, each with its rank."""
    name, _, versions = toolchain.partition("@")
    specs = (f"{name}={v}" if v[:1].isdigit() else f"{name} {v}".strip() for v in versions.split("||"))
    return list(enumerate(specs))
