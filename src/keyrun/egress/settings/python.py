"""pip's and uv's indexes."""

import configparser
import os
import re
from typing import NamedTuple

from keyrun.egress.settings.common import (
    Registry,
    basic,
    config_home,
    home,
    laid_out,
    read_text,
    read_toml,
    registry,
    system_configs,
    unreadable,
)


class Indexes(NamedTuple):
    default: Registry | None
    extra: tuple[Registry, ...]
    first_wins: bool
    """uv takes a package from the first index that has it, and asks the default one last. pip merges them all."""

    @property
    def configured(self) -> tuple[Registry, ...]:
        return (*self.extra, self.default) if self.default else self.extra


def pip_options() -> dict[str, str]:
    chosen = os.environ.get("PIP_CONFIG_FILE", "")
    paths = [*system_configs("pip/pip.conf"), "/etc/pip.conf"]
    if not os.path.exists(chosen):
        paths += [home(".pip/pip.conf"), config_home("pip/pip.conf")]
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in [] if chosen == os.devnull else filter(None, [*paths, chosen]):
        parser = configparser.RawConfigParser()
        try:
            parser.read_string(read_text(path))
        except configparser.Error as error:
            raise unreadable(path, getattr(error, "lineno", None) or getattr(error, "errors", [[None]])[0][0]) from None
        for section in sections.keys() & parser.sections():
            sections[section] |= {name.replace("_", "-"): value for name, value in parser.items(section)}
    from_env = {name[4:].lower().replace("_", "-"): value for name, value in os.environ.items() if name[:4] == "PIP_"}
    return sections["global"] | sections["install"] | {name: value for name, value in from_env.items() if value}


def pip_indexes() -> Indexes:
    options = pip_options()
    default = registry(url, "index-url for pip") if (url := options.get("index-url")) else None
    extra = (registry(url, "extra-index-url for pip") for url in options.get("extra-index-url", "").split())
    return Indexes(default, tuple(extra), first_wins=False)


@laid_out("uv.toml")
def uv_indexes() -> Indexes:
    env = os.environ
    defaults = [_named(env[name]) for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL") if env.get(name)]
    extra = [_named(word) for name in ("UV_INDEX", "UV_EXTRA_INDEX_URL") for word in env.get(name, "").split()]
    for path in _uv_files():
        document = read_toml(path)
        for index in document.get("index", ()):
            if index.get("default") or not index.get("explicit"):
                (defaults if index.get("default") else extra).append(_index(index.get("name"), index["url"]))
        for table in (document, document.get("pip", {})):
            defaults += [_index(None, table["index-url"])] if "index-url" in table else []
            extra += [_index(None, url) for url in table.get("extra-index-url", ())]
    return Indexes(defaults[0] if defaults else None, tuple(extra), first_wins=True)


@laid_out("uv.toml")
def uv_explicit_indexes() -> list[Registry]:
    """uv asks these only for the packages that a project ties to them."""
    indexes = (index for path in _uv_files() for index in read_toml(path).get("index", ()))
    return [_index(index.get("name"), index["url"]) for index in indexes if index.get("explicit")]


def _uv_files() -> list[str]:
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        return [chosen]
    if os.environ.get("UV_NO_CONFIG", "").lower() in ("1", "true", "yes", "on"):
        return []
    system = [path for path in (*system_configs("uv/uv.toml"), "/etc/uv/uv.toml") if os.path.exists(path)]
    return [config_home("uv/uv.toml"), *system[:1]]


def _named(text: str) -> Registry:
    match = re.fullmatch(r"([\w.-]+)=(.*)", text)
    return _index(match[1], match[2]) if match else _index(None, text)


def _index(name: str | None, url: str) -> Registry:
    prefix = f"UV_INDEX_{re.sub(r'[^A-Z0-9]', '_', (name or '').upper())}_"
    user, password = os.environ.get(prefix + "USERNAME", ""), os.environ.get(prefix + "PASSWORD", "")
    return registry(url, "index for uv", basic(user, password) if name and (user or password) else None)
