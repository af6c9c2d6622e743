"""`runner add`: what it checks, and the steps that make this machine a runner. Planning changes only the saved key."""

import glob
import os
import re
from contextlib import closing

from keyrun.forge.actions import Actions
from keyrun.forge.github_login import Login
from keyrun.forge.runners import Release, Runners
from keyrun.insights.exposure import exposure
from keyrun.insights.health import Platform
from keyrun.machines import platforms, secret_files, units
from keyrun.machines.key import Key, ensure_key, find_key, require_key
from keyrun.machines.releases import current_release
from keyrun.machines.steps import Plan, Setup, Steps
from keyrun.machines.units import HEALTH_FILE, HEARTBEAT, KEY_COPY, SETTINGS, USER, Credential
from keyrun.machines.wanted import Wanted, refuse_public
from keyrun.model.errors import MachineError, UsageError
from keyrun.model.units import MIB
from keyrun.store.settings import size_setting

UNITS, USERS_FILE = "/etc/systemd/system", f"/etc/sysusers.d/{USER}.conf"
_LEAST_MEMORY = 512 * MIB
"""GitHub's runner and its supervisor take half of that."""


def plan_add(wanted: Wanted, memory: str, root: str, platform: Platform, *, is_dry: bool) -> Plan:
    steps, cap, login = Steps(root), _memory_cap(memory), Login()
    token, source = _github_token(wanted, login)
    with closing(login.open(token)) as api:
        actions, runners = Actions(api, login.api_url, wanted.repo), Runners(api, wanted.repo)
        refuse_public(about := actions.about(), wanted)
        release = current_release(runners, "osx" if platform == "macos" else "linux")
        found = exposure(actions, runners, about, has_runners=True)
    warnings = [f"{each.path}: {each.message}" if each.path else each.message for each in found.findings]
    warnings += [gap.message for gap in found.missing]
    if platform == "macos":
        following = platforms.macos_steps(wanted, about, release, login.host)
        return Plan(
            Setup(about.name, wanted.runner, platforms.macos_labels(wanted), None, is_dry, warnings, [], following), []
        )
    if platform == "wsl2":
        platforms.turn_on_systemd(steps)
    elif not (steps.is_live or steps.root):
        _without_systemd(wanted, warnings, is_dry=is_dry)
    key = _health_key(wanted, warnings, is_dry=is_dry)
    if not key and not steps.exists(HEALTH_FILE):
        warnings.append(
            "there is no health key, so heartbeat and hooks are off. To turn them on, set KEYRUN_SERVER and an "
            "admin's KEYRUN_TOKEN, and run this again."
        )
    warnings += platforms.selinux_warnings(steps)
    _install(steps, wanted, cap, login, source, key)
    following = _next_steps(steps, wanted, release, source, platform)
    commands, unit = [step.shown for step in steps.listed], units.runner_unit_name(wanted)
    setup = Setup(about.name, wanted.runner, wanted.all_labels, unit, is_dry, warnings, commands, following)
    return Plan(setup, steps.listed)


def token_copy(wanted: Wanted) -> str:
    return f"{SETTINGS}/{wanted.instance}.token"


def installed_runners(steps: Steps) -> list[str]:
    return sorted(glob.glob(f"{USER}-*.service", root_dir=steps.root + UNITS))


def _memory_cap(memory: str) -> str:
    if re.fullmatch(r"([1-9]\d?|100) ?%", memory.strip()):
        return memory.replace(" ", "")
    if (size := size_setting("--memory", memory)) < _LEAST_MEMORY:
        raise UsageError("bad_size", "--memory must be 512MiB or more", "Write a size such as 8GiB, or 75%.")
    return f"{size // MIB}M"


def _github_token(wanted: Wanted, login: Login) -> tuple[str, Credential]:
    """The one to use now, and where the service gets its own."""
    if path := wanted.token_file:
        _require_root_only(path)
        token = secret_files.read_secret(path) if os.access(path, os.R_OK) else login.token()
        return token, Credential(secret_files.TOKEN, path, None)
    token, hosts = login.token(), secret_files.gh_hosts_file()
    if secret_files.gh_token_in(hosts, login.host) == token:
        return token, Credential(secret_files.GH_HOSTS, hosts, None)
    return token, Credential(secret_files.TOKEN, token_copy(wanted), token)


def _require_root_only(path: str) -> None:
    try:
        found = os.stat(path)
    except PermissionError:
        return
    except OSError as error:
        raise UsageError("no_token", f"--token-file {path}: {error.strerror}", "Check the path.") from None
    if found.st_uid != 0 or found.st_mode & 0o077:
        hint = f"Run `sudo chown root: {path}` and `sudo chmod 600 {path}`."
        raise UsageError("exposed_token", f"others than root can read {path}", hint)


def _without_systemd(wanted: Wanted, warnings: list[str], *, is_dry: bool) -> None:
    message = "systemd is not running on this machine"
    hint = f"Have your own supervisor run `keyrun runner serve --repo {wanted.repo}` as an unprivileged user."
    if not is_dry:
        raise MachineError("no_systemd", message, hint)
    warnings.append(f"{message}, so this plan cannot be carried out here. {hint}")


def _health_key(wanted: Wanted, warnings: list[str], *, is_dry: bool) -> Key | None:
    server, key = os.environ.get("KEYRUN_SERVER", "").strip().rstrip("/"), find_key()
    if server and os.environ.get("KEYRUN_TOKEN") and not os.environ.get("KEYRUN_RUNNER_KEY"):
        if is_dry:
            return key if key and key.server == server else Key(server, "one that is yet to be made")
        try:
            ensure_key(wanted.host, [])
            key = require_key()
        except UsageError as error:
            if error.code != "forbidden":
                raise
            warnings.append("KEYRUN_TOKEN is not an admin's, so no health key can be made with it.")
    if key and not is_dry:
        try:
            key.identify(wanted.repo)
        except UsageError as error:
            if error.code != "unknown_repository":
                raise
            warnings.append(f"{error.message}, so its jobs' reports will be refused. {error.hint}")
    return key


def _install(steps: Steps, wanted: Wanted, cap: str, login: Login, token: Credential, key: Key | None) -> None:
    if steps.read(USERS_FILE) != units.SYSUSERS or not steps.has_user(USER):
        steps.write(USERS_FILE, units.SYSUSERS)
        steps.run("systemd-sysusers", *steps.in_root, steps.root + USERS_FILE)
    has_health = key is not None or steps.exists(HEALTH_FILE)
    is_new_key = False
    if key and (steps.read(HEALTH_FILE) != units.health_settings(key) or not steps.exists(KEY_COPY)):
        is_new_key = True
        steps.write(KEY_COPY, f"{key.secret}\n", is_secret=True)
        steps.write(HEALTH_FILE, units.health_settings(key))
    texts, own = {HEARTBEAT: units.heartbeat_unit(wanted.host)} if has_health else {}, units.runner_unit_name(wanted)
    credentials = [token, units.HEALTH_KEY] if has_health else [token]
    texts[own] = units.runner_unit(wanted, cap, {"GITHUB_API_URL": login.api_url}, credentials)
    is_lost = token.secret and not steps.exists(token.path)
    changed = [name for name, text in texts.items() if is_lost or steps.read(f"{UNITS}/{name}") != text]
    if token.secret and own in changed:
        steps.write(token.path, f"{token.secret}\n", is_secret=True)
    if token.path != token_copy(wanted):
        steps.delete(token_copy(wanted))
    for name in changed:
        steps.write(f"{UNITS}/{name}", texts[name])
    if changed and steps.is_live:
        steps.run("systemctl", "daemon-reload")
    steps.run("systemctl", *steps.in_root, "enable", *texts)
    for name in texts if steps.is_live else ():
        hint = f"`sudo journalctl -u {name}` says why. It tries again each minute, until `keyrun runner remove`."
        steps.run("systemctl", "restart" if is_new_key or name in changed else "start", name, hint=hint)
    if is_new_key and steps.is_live and (others := [name for name in installed_runners(steps) if name != own]):
        steps.run("systemctl", "try-restart", "--no-block", *others)


def _next_steps(steps: Steps, wanted: Wanted, release: Release, token: Credential, platform: Platform) -> list[str]:
    label = wanted.all_labels[0]
    said = [
        f"The service fetches {release.file}, checks its SHA-256, and takes each job as a new runner in a new sandbox. "
        f"Its log: `sudo journalctl -fu {units.runner_unit_name(wanted)}`."
    ]
    if token.secret:
        said.append(
            f"A service cannot read a keyring or your shell, so your GitHub token is copied to {token.path}, which "
            "only root can read. With --token-file you can give it one for this repository alone."
        )
    said += platforms.wsl_steps(is_live=steps.is_live) if platform == "wsl2" else []
    preview = f"keyrun runner placement preview --repo {wanted.repo} --to {label}"
    return [*said, f"Jobs reach it with `runs-on: {label}`. `{preview}` shows which would move."]
