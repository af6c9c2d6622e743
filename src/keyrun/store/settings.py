"""Where state lives, and the size limits that the environment may change."""

import os
from typing import NamedTuple, cast, get_args

from keyrun.model.errors import UsageError
from keyrun.model.results import Isolation
from keyrun.model.units import parse_size


class Settings(NamedTuple):
    home: str
    cache: str
    store_size: int
    log_size: int
    output_size: int
    isolation: Isolation | None = None


def read_settings() -> Settings:
    home = os.environ.get("KEYRUN_HOME") or _xdg("XDG_DATA_HOME", "~/.local/share")
    return Settings(
        home=os.path.realpath(os.path.expanduser(home)),
        cache=os.path.realpath(_xdg("XDG_CACHE_HOME", "~/.cache")),
        store_size=_size("KEYRUN_MAX_STORE_SIZE", "20GiB"),
        log_size=_size("KEYRUN_MAX_LOG_SIZE", "1GiB"),
        output_size=_size("KEYRUN_MAX_OUTPUT_SIZE", "8GiB"),
        isolation=_isolation(os.environ.get("KEYRUN_ISOLATION", "").strip()),
    )


def size_setting(name: str, text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise UsageError("bad_size", f"{name}: {error}", "Write a size such as 500MiB or 20GiB.") from None


def _isolation(text: str) -> Isolation | None:
    if text.lower() not in ("", *get_args(Isolation)):
        raise UsageError("usage", f'KEYRUN_ISOLATION cannot be "{text[:200]}"', "Write namespaces or microvm.")
    return cast(Isolation, text.lower()) or None


def _size(variable: str, default: str) -> int:
    return size_setting(variable, os.environ.get(variable) or default)


def _xdg(variable: str, default: str) -> str:
    folder = os.environ.get(variable, "")
    return os.path.join(folder if os.path.isabs(folder) else os.path.expanduser(default), "keyrun")
