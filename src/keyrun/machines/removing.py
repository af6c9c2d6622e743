"""`runner remove`: the steps that undo `runner add`. The last runner takes the user and the heartbeat with it."""

from keyrun.machines import units
from keyrun.machines.adding import UNITS, USERS_FILE, installed_runners, token_copy
from keyrun.machines.steps import Plan, Setup, Steps
from keyrun.machines.units import HEALTH_FILE, HEARTBEAT, KEY_COPY, STATE, USER
from keyrun.machines.wanted import Wanted


def plan_remove(wanted: Wanted, root: str, *, is_dry: bool) -> Plan:
    steps, unit = Steps(root), units.runner_unit_name(wanted)
    installed = installed_runners(steps)
    others = [name for name in installed if name != unit]
    going = [name for name in (unit, *[HEARTBEAT] * (not others)) if steps.exists(f"{UNITS}/{name}")]
    if going:
        steps.run("systemctl", *steps.in_root, "disable", *["--now"] * steps.is_live, *going)
    own = [*(f"{UNITS}/{name}" for name in going), token_copy(wanted), units.state_of(wanted)]
    steps.delete(*own, *(() if others else (HEALTH_FILE, KEY_COPY, STATE, USERS_FILE)))
    if going and steps.is_live:
        steps.run("systemctl", "daemon-reload")
    if not others and steps.has_user(USER):
        steps.run("userdel", *(["--prefix", steps.root] if steps.root else []), USER)
    warnings = (
        [] if unit in installed else [f"{unit} is not installed" + f"; these are: {', '.join(others)}" * bool(others)]
    )
    following = [
        "Jobs that ask for this runner will wait a day and then fail. "
        f"`keyrun runner placement show --repo {wanted.repo}` says which do."
    ] * (unit in installed)
    if HEARTBEAT in going:
        following.append("The health key stays valid until `keyrun token revoke`.")
    commands = [step.shown for step in steps.listed]
    return Plan(Setup(wanted.repo, wanted.runner, [], unit, is_dry, warnings, commands, following), steps.listed)
