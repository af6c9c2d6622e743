"""Budgets. A change is always previewed first."""

import math
import re

from starlette.responses import Response

from keyrun.admission.budgets import ACCOUNT_KINDS, Account, AccountKind, Period
from keyrun.api.routing import Text, TheHub
from keyrun.ci import spending
from keyrun.ci.budget_preview import preview
from keyrun.ci.runs import Which
from keyrun.console.visit import Name, Pages, TheVisit
from keyrun.model.errors import UsageError

pages = Pages()


@pages("GET /budgets", "read")
def budget_list(visit: TheVisit, hub: TheHub) -> Response:
    return visit.page("budgets", budgets=spending.show(hub, visit.caller, Which()), kinds=ACCOUNT_KINDS)


@pages("GET /budget", "administer", "change a budget")
def budget(visit: TheVisit, hub: TheHub, kind: AccountKind, name: Text, period: Period, usd: Name = "") -> Response:
    account = Account(kind, name.strip() or name)
    shown = preview(hub, visit.caller, account, period, None)
    if not usd and shown.enough_usd is not None:
        usd = f"{math.ceil(round(shown.enough_usd * 100, 7)) / 100:.2f}"
    with visit.keeping_the_form():
        shown = preview(hub, visit.caller, account, period, _amount(usd)) if usd else shown
    return visit.page("budget", preview=shown, usd=usd.strip(), is_previewed=bool(usd) and not visit.error)


@pages("POST /set-budget", "administer", "change a budget")
def set_budget(visit: TheVisit, hub: TheHub, kind: AccountKind, name: Text, period: Period, usd: Name) -> Response:
    spending.set_budget(hub, visit.caller, Account(kind, name), period, _amount(usd))
    return visit.go_to("budgets", saved=1)


def _amount(text: str) -> float | None:
    if text.strip().lower() == "none":
        return None
    if match := re.fullmatch(r"\$? ?(\d{1,9}\.?\d*|\.\d+)", text.strip(), re.ASCII):
        return float(match[1])
    raise UsageError("usage", f'"{text[:100]}" is no amount', "Write dollars, such as 2.50, or none.")
