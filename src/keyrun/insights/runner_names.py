"""The names of the runners that `runner add` sets up. Each job has a new one, which begins with the service's."""

import re
import secrets

_REGISTERED = re.compile(r"(keyrun-([a-z0-9-]+)-\d+)-[0-9a-f]{8}")
_MAX_HOST = 40
"""GitHub takes names of 64 characters."""


def host_name(given: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", given.partition(".")[0].lower())[:_MAX_HOST].strip("-") or "host"


def host_label(host: str) -> str:
    return f"keyrun-{host}"


def service_name(host: str, slot: int) -> str:
    return f"{host_label(host)}-{slot}"


def new_name(host: str, slot: int) -> str:
    return f"{service_name(host, slot)}-{secrets.token_hex(4)}"


def lasting_name(runner: str) -> str:
    match = _REGISTERED.fullmatch(runner)
    return match[1] if match else runner


def host_of(runner: str) -> str | None:
    """None unless it is named as keyrun names them."""
    match = _REGISTERED.fullmatch(runner)
    return match[2] if match else None
