"""A fresh look at all that decides where a repository's jobs run."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from keyrun.db.protocol import Records
from keyrun.forge.actions import Actions
from keyrun.forge.http import Refused
from keyrun.insights.definitions import Definitions
from keyrun.insights.fetching import Fetcher, Manners
from keyrun.insights.records import Facts, Ledger
from keyrun.insights.sync import workflow_files
from keyrun.insights.values import Gap

T = TypeVar("T")


class Survey(NamedTuple):
    facts: Facts
    """Its variables are the repository's own."""
    inherited: dict[str, str]
    lists_every_runner: bool

    def definitions(self, name: str | None = None, value: str | None = None) -> Definitions:
        """With a name, as if the repository's variable had that value. None is not set."""
        if (own := self.facts.variables) is None:
            return Definitions(self.facts)
        own = {key: each for key, each in own.items() if key != name}
        changed = {name: value} if name and value is not None else {}
        return Definitions(self.facts._replace(variables=self.inherited | own | changed))


def survey(db: Records, actions: Actions, manners: Manners, *, needs_variables: bool) -> Survey:
    ledger, gaps = Ledger(db, actions.source), list[Gap]()
    patiently = Fetcher(ledger, actions, manners).patiently

    def optional(call: Callable[[], T], code: str, loss: str) -> T | None:
        try:
            return patiently(call)
        except Refused as refusal:
            if refusal.status == 401:
                raise
            gaps.append(Gap(code, f"{loss}. {refusal.hint}"))
            return None

    about, variables = patiently(actions.about), actions.repository_variables
    files = patiently(lambda: workflow_files(actions, ledger.state()[0] or Facts(about)))
    runners = optional(actions.runners, "runners_not_listed", "runners cannot be listed")
    shared = None
    if about.is_of_organization:
        loss = "the organization's runners cannot be listed"
        shared = optional(actions.organization_runners, "organization_runners_not_listed", loss)
    approval = None
    if not about.is_private:
        approval = optional(
            actions.fork_approval, "fork_approval_not_read", "it is not known which forks need approval"
        )

    def read_variables() -> tuple[dict[str, str], dict[str, str]]:
        return variables.own(whole=True), variables.inherited(whole=True) if about.is_of_organization else {}

    loss = "variables cannot be read, so it is not known where the jobs that read one go"
    both = patiently(read_variables) if needs_variables else optional(read_variables, "variables_not_read", loss)
    own, inherited = both or (None, {})
    facts = Facts(about, (*(runners or ()), *(shared or ())), files, own, approval, tuple(gaps))
    return Survey(facts, inherited, runners is not None and (shared is not None or not about.is_of_organization))
