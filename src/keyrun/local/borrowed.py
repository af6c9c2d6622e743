"""A server's results, for a run on this machine. They are asked for each time, so a revocation reaches here too."""

from collections.abc import Sequence
from functools import cached_property

from keyrun.db.protocol import batches
from keyrun.local.session import Session
from keyrun.model.errors import KeyrunError
from keyrun.model.ids import Key, digest_of
from keyrun.model.plain import revive
from keyrun.model.results import Result
from keyrun.model.task import Task
from keyrun.remote.client import Client
from keyrun.remote.messages import Lent, LentResults
from keyrun.remote.naming import repository_name
from keyrun.remote.transfer import Shelf
from keyrun.store.blobs import BadBlob
from keyrun.store.results import Results


class Lender:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._store = session.store
        self._has_failed = False

    def close(self) -> None:
        if "_shelf" in vars(self):
            self._shelf.client.close()

    def results(self, keyed: Sequence[tuple[Task, Key]], *, with_files: bool) -> dict[str, Result]:
        """By task name. Any trouble is a miss."""
        found: dict[Key, Result] = {}
        needed = {key for task, key in keyed if with_files or task.recipe.emits}
        try:
            for keys in () if self._has_failed else batches({key for _, key in keyed}):
                client, _, query = self._shelf
                answer = client.call("POST", "/results/lookup", query=dict(query), json={"digests": keys})
                found |= self._take(revive(LentResults, answer).results, needed)
        except KeyrunError as error:
            self._has_failed = True
            self._session.observer.warning(f"the server's results are not used: {error.message}")
        return {task.name: found[key] for task, key in keyed if key in found}

    @cached_property
    def _shelf(self) -> Shelf:
        client = Client.from_environment()
        return Shelf(client, "/results", {"repo": repository_name(client, self._session.folder)})

    def _take(self, offered: list[Lent], needed: set[Key]) -> dict[Key, Result]:
        store = self._store
        self._shelf.fetch(store, [each.execution.envelope for each in offered if each.execution.envelope])
        whole = self._with_files([each for each in offered if each.execution.key in needed])
        found = {}
        with store.db.transaction():
            for execution, origin, flaky, public_key in whole + [e for e in offered if e.execution.key not in needed]:
                results, key = Results(store.db, store.blobs, origin), bytes.fromhex(public_key)
                if origin.tier not in ("shared", "protected") or not execution.outputs:
                    continue
                results.trust(digest_of(key), key, origin.tier)
                if not results.is_signed(execution):
                    self._session.observer.warning(f"the server's result for {execution.key[:12]} has a bad signature")
                    continue
                if execution.key in needed and not results.execution(execution.id):
                    results.record(execution, reusable=False)
                found[execution.key] = Result(execution.id, execution.outputs, flaky)
        return found

    def _with_files(self, offered: list[Lent]) -> list[Lent]:
        try:
            self._shelf.fetch_trees(self._store, [e.execution.outputs for e in offered if e.execution.outputs])
        except BadBlob:
            return [kept for each in offered for kept in self._with_files([each])] if len(offered) > 1 else []
        # Logs expire before results do.
        self._shelf.fetch(self._store, [blob for each in offered for blob in each.execution.blobs], must=False)
        return offered
