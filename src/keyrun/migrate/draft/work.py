"""What one job of a matrix does, once GitHub's own words are gone from it, and the calls that stand for that."""

from dataclasses import dataclass, field
from typing import NamedTuple

from keyrun.migrate.shell import Command
from keyrun.migrate.values import Remark
from keyrun.model.errors import Location


class Unmatched(Exception):
    """Why one step is not converted."""


class LeftOut(Exception):
    """Why none of the job's steps are, for these values of its matrix."""


class Code(NamedTuple):
    """A Starlark name, or with `fields` or an argument, a call."""

    name: str
    argument: str | None = None
    fields: tuple[tuple[str, str], ...] = ()


Env = dict[str, str | Code]


class Script(NamedTuple):
    text: str
    at: Location
    label: str = ""
    workdir: str = "."
    env: tuple[tuple[str, str | Code], ...] = ()
    """Its own variables, whose values are known."""
    setting: tuple[str, ...] = ()
    """Lines of shell that set its other variables."""
    exports: tuple[str, ...] = ()
    """Lines that come after it, and hold for later steps."""
    checks_pipes: bool = True
    may_fail: bool = False
    commands: tuple[Command, ...] = ()
    """With those of the scripts that it calls."""

    @property
    def is_bare(self) -> bool:
        return not (self.setting or self.exports or self.may_fail)


class Artifact(NamedTuple):
    name: str
    path: str
    """An output: the one file, or the folder of them."""


class Dry(NamedTuple):
    at: Location
    text: str


@dataclass
class Work:
    scripts: list[Script] = field(default_factory=list)
    env: Env = field(default_factory=dict)
    toolchains: dict[str, str] = field(default_factory=dict)
    """Versions by name. An empty one is left to discovery."""
    services: list[Code] = field(default_factory=list)
    artifacts: list[Artifact] = field(default_factory=list)
    dry: list[Dry] = field(default_factory=list)
    notes: list[Remark] = field(default_factory=list)
    settings: dict[str, object] = field(default_factory=dict)
    """Other fields of task()."""
    does_something: bool = False
    """More than to install, or to move artifacts."""


class Call(NamedTuple):
    rule: str
    fields: dict[str, object]
    binds: str = ""
    """The variable that takes what it returns. It is then not a task of the job's own."""

    @property
    def name(self) -> str:
        return str(self.fields["name"])
