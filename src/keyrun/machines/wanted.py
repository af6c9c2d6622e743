"""One runner service, as it was asked for."""

import os
import re
from dataclasses import dataclass

from keyrun.forge.actions_values import About
from keyrun.insights.runner_names import host_label, service_name
from keyrun.machines.releases import processor
from keyrun.model import contract
from keyrun.model.errors import UsageError

_MOST_LABELS = 90
_TAKEN = ("/etc", "/run", "/sys", "/var/tmp", "/var/lib/keyrun-runner", "/dev", "/proc", "/tmp", contract.WORKSPACE)


@dataclass(frozen=True)
class Wanted:
    repo: str
    host: str
    slot: int = 1
    labels: tuple[str, ...] = ()
    mounts: tuple[str, ...] = ()
    allow_public: bool = False
    token_file: str | None = None

    def __post_init__(self) -> None:
        odd = [label for label in self.labels if not re.fullmatch(r"\w[\w.:=/-]{0,99}", label, re.ASCII)]
        if odd or len(self.labels) > _MOST_LABELS:
            problem = f'"{odd[0][:100]}" is no label' if odd else f"there are more than {_MOST_LABELS} labels"
            raise UsageError("usage", problem, "A label has letters, digits and . _ - : = /")
        for path in self.mounts:
            if not os.path.isdir(path) or re.search(r"[\x00-\x1f:]", path):
                raise UsageError("usage", f"--mount: {path} is not a folder", "Give one, with no colon in its name.")
            if taken := next((each for each in _TAKEN if os.path.commonpath([path, each]) in (path, each)), None):
                raise UsageError("usage", f"--mount: {path} overlaps {taken}, which jobs must not share", "Move it.")

    @property
    def runner(self) -> str:
        return service_name(self.host, self.slot)

    @property
    def instance(self) -> str:
        """No owner's name has a dot in it."""
        return f"{self.repo.lower().replace('/', '.')}-{self.slot}"

    @property
    def all_labels(self) -> list[str]:
        """GitHub adds none to a just-in-time runner."""
        labels = host_label(self.host), "self-hosted", "linux", processor(), *self.labels
        return list({label.lower(): label for label in labels}.values())

    @property
    def arguments(self) -> list[str]:
        """Of `runner serve`."""
        words = ["--repo", self.repo, "--host", self.host, "--slot", str(self.slot)]
        words += [word for label in self.labels for word in ("--label", label)]
        return (
            words
            + [word for path in self.mounts for word in ("--mount", path)]
            + ["--allow-public"] * self.allow_public
        )


def refuse_public(about: About, wanted: Wanted) -> None:
    if not about.is_private and not wanted.allow_public:
        message = f"{about.name} is public, so anybody's pull request could run code on this machine"
        hint = "GitHub's own runners are free for it. If you are sure, give --allow-public."
        raise UsageError("public_repository", message, hint)
