"""What all clients' settings share: registries, credentials and files."""

import netrc
import os
import re
import tomllib
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

from keyrun.egress.addresses import normalized, origin_of
from keyrun.egress.messages import BadSetting


@dataclass(frozen=True)
class Registry:
    url: str
    """Normalized, and ending in a slash."""
    authorization: str | None = field(default=None, repr=False)

    def authorize(self, url: str) -> str | None:
        return self.authorization if origin_of(url) == origin_of(self.url) else None


def registry(url: str, setting: str, authorization: str | None = None) -> Registry:
    """Without `authorization`, it takes the credentials in the address, or else those in .netrc."""
    try:
        address, parts = normalized(url.strip()).rstrip("/") + "/", urlsplit(url.strip())
    except ValueError as error:
        raise BadSetting(f"the proxy cannot use this machine's {setting}: {error}") from None
    if not authorization and (parts.username or parts.password):
        authorization = basic(unquote(parts.username or ""), unquote(parts.password or ""))
    return Registry(address, authorization or from_netrc(address))


def basic(user: str, password: str) -> str:
    return "Basic " + b64encode(os.fsencode(f"{user}:{password}")).decode()


def from_netrc(url: str) -> str | None:
    """Its `default` entry is not used: that would go to public registries."""
    path = os.environ.get("NETRC") or home(".netrc")
    try:
        hosts = netrc.netrc(path).hosts
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (netrc.NetrcParseError, OSError, ValueError) as error:
        raise unreadable(path, getattr(error, "lineno", None)) from None
    origin = origin_of(url)
    entry = hosts.get(origin.authority) or hosts.get(origin.host)
    return basic(entry[0], entry[2]) if entry else None


def home(path: str) -> str:
    return os.path.join(os.path.expanduser("~"), path)


def config_home(path: str) -> str:
    return os.path.join(os.environ.get("XDG_CONFIG_HOME") or home(".config"), path)


def system_configs(path: str) -> list[str]:
    return [os.path.join(folder, path) for folder in (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")]


def read_text(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig") as stream:
            return stream.read()
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except OSError as error:
        raise BadSetting(f"{path} cannot be read: {error.strerror}") from None
    except ValueError:
        raise BadSetting(f"{path} cannot be read: it is not UTF-8") from None


def read_toml(path: str) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        line = re.search(r"line (\d+)", str(error))
        raise unreadable(path, int(line[1]) if line else None) from None


@contextmanager
def laid_out(what: str) -> Iterator[None]:
    """Around the use of settings that parse, but may have a value of the wrong type or lack one."""
    try:
        yield
    except (AttributeError, LookupError, TypeError):
        raise BadSetting(f"this machine's {what} is not laid out as its client reads it") from None


def unreadable(path: str, line: int | None) -> BadSetting:
    """A parser's own message would quote the file, and so perhaps a password."""
    return BadSetting(f"{path}{f':{line}' if line else ''} cannot be read: its syntax is wrong")
