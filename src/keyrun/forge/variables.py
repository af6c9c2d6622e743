"""One repository's variables for GitHub Actions. GitHub has no compare-and-swap for them."""

from typing import NamedTuple

from keyrun.forge import fields
from keyrun.forge.api import Api

READ = "Variables (read)"
WRITE = "Variables (read and write)"


class Variable(NamedTuple):
    value: str
    updated_at: float
    """By GitHub's clock, in whole seconds."""


class Variables:
    def __init__(self, api: Api, repository_path: str) -> None:
        self._api = api
        self._path = f"{repository_path}/actions"

    def own(self, *, whole: bool = False) -> dict[str, str]:
        """Unless `whole`, each value is on one line, and cut if it is long."""
        return self._listed("variables", whole)

    def inherited(self, *, whole: bool = False) -> dict[str, str]:
        """Likewise, those that its organization shares with it."""
        return self._listed("organization-variables", whole)

    def find(self, name: str) -> Variable | None:
        """One of its own, exactly as it is stored."""
        return self._api.find(f"{self._path}/variables/{name}", _exact, needs=READ)

    def change(self, name: str, value: str | None, *, exists: bool) -> None:
        """None deletes it. If `exists` is wrong, GitHub refuses with 404 or 409."""
        every = f"{self._path}/variables"
        if value is None:
            self._api.write("DELETE", f"{every}/{name}", None, needs=WRITE)
        elif exists:
            self._api.write("PATCH", f"{every}/{name}", {"name": name, "value": value}, needs=WRITE)
        else:
            self._api.write("POST", every, {"name": name, "value": value}, needs=WRITE)

    def _listed(self, kind: str, whole: bool) -> dict[str, str]:
        listed = self._api.pages(f"{self._path}/{kind}?per_page=30", _named, needs=READ, within="variables")
        return {name: value if whole else one_line(value) for name, value in listed}


def one_line(value: str) -> str:
    return fields.text({"value": value}, "value")


def _named(body: object) -> tuple[str, str]:
    return fields.text(body, "name").upper(), fields.optional(body, "value", str) or ""


def _exact(body: object) -> Variable:
    if (updated_at := fields.moment(body, "updated_at")) is None:
        raise fields.Malformed("updated_at is missing")
    return Variable(fields.required(body, "value", str), updated_at)
