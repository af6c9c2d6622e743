"""Requests to move jobs, and the CI policy. Only a server has them."""

from urllib.parse import quote

from keyrun.client.actions_routes import ActionsRoutes
from keyrun.insights.placement.policy import CiPolicy
from keyrun.insights.placement.values import PlacementRequests, Wanted, WholeRequest
from keyrun.model.errors import UsageError
from keyrun.model.plain import plain


class Requests(ActionsRoutes):
    def make(self, repo: str | None, wanted: Wanted, reason: str | None) -> WholeRequest:
        body = {"repo": repo, "reason": reason or None, **wanted._asdict()}
        return self._call(WholeRequest, "POST", "placements", json=body)

    def listed(self, repo: str | None, limit: int) -> PlacementRequests:
        return self._call(PlacementRequests, "GET", "placements", query={"repo": repo, "limit": limit})

    def show(self, number: str) -> WholeRequest:
        return self._call(WholeRequest, "GET", _path(number))

    def run(self, number: str) -> WholeRequest:
        return self._call(WholeRequest, "POST", f"{_path(number)}/run")

    def cancel(self, number: str) -> WholeRequest:
        return self._call(WholeRequest, "POST", f"{_path(number)}/cancel")

    def revert(self, number: str, reason: str | None) -> WholeRequest:
        return self._call(WholeRequest, "POST", f"{_path(number)}/revert", json={"reason": reason or None})

    def policy(self) -> CiPolicy:
        return self._call(CiPolicy, "GET", "policy")

    def save_policy(self, policy: CiPolicy) -> CiPolicy:
        return self._call(CiPolicy, "PUT", "policy", json=plain(policy))


def _path(number: str) -> str:
    if not number.replace("-", "").isalnum():
        hint = "It looks like pl-1a2b3c4d. `keyrun runner placement list` shows them."
        raise UsageError("unknown_placement", f'"{number[:100]}" is not the ID of a placement request', hint)
    return f"placements/{quote(number)}"
