"""Where two verdicts differ, whether that is explained, and what to do once all of them are."""

from collections.abc import Sequence
from typing import Literal

from keyrun.migrate.shadow.values import Side, Switch, Totals

VERDICT = "keyrun/verdict"

_UNTESTED = ("machine", "never_ran")
_ALIKE = {"pre_existing": "code", "never_ran": "machine"}


def outcome(side: Side) -> str:
    return _ALIKE.get(side.verdict, side.verdict)


def both_tested(actions: Side, keyrun: Side) -> bool:
    return actions.verdict not in _UNTESTED and keyrun.verdict not in _UNTESTED


def own_explanation(actions: Side, keyrun: Side) -> tuple[Literal["flaky", "machine"], str] | None:
    """A flake explains a difference from a pass. It does not explain why the other side fails for good."""
    for name, side, other in (("Actions", actions, keyrun), ("keyrun", keyrun, actions)):
        if side.verdict in _UNTESTED and side.is_certain:
            return "machine", f"{name} did not test the code: {side.reason}"
        if side.verdict == "flaky" and other.verdict == "passed":
            return "flaky", f"on {name}, {', '.join(side.failed)} both failed and passed"
    return None


def totals(sides: Sequence[Side]) -> Totals:
    times = sorted(side.seconds for side in sides)
    p50, p95 = (round(times[-(-len(times) * share // 100) - 1], 1) if times else None for share in (50, 95))
    return Totals(p50, p95, round(sum(side.usd for side in sides), 6))


def switch(repo: str, branch: str, compared: set[str], staying: set[str], workflows: set[str]) -> Switch:
    steps = [
        f"Run `keyrun migrate shadow --stop --repo {repo}`. keyrun's checks then show their real state.",
        f"In the rules that protect {branch}, require {VERDICT}.",
        "Then stop requiring the compared checks, wherever they are required.",
        f"When you are sure, take their jobs out of {', '.join(sorted(workflows))}.",
    ]
    way_back = [
        "If you took jobs out of the workflows, revert that commit.",
        f"Require their checks again, and then stop requiring {VERDICT}.",
        f"Run `keyrun migrate shadow --start --repo {repo}`.",
    ]
    return Switch([VERDICT], sorted(compared - staying), sorted(staying), steps, way_back)
