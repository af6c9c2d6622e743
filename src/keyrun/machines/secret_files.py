"""Files that hold one token, and the copies of them that systemd hands to a service."""

import os
import re
from contextlib import suppress

import yaml

from keyrun.model.errors import UsageError

TOKEN, GH_HOSTS = "github-token", "gh-hosts"
_MOST_BYTES = 4096


def credential(name: str) -> str | None:
    folder = os.environ.get("CREDENTIALS_DIRECTORY")
    return f"{folder}/{name}" if folder and os.path.exists(f"{folder}/{name}") else None


def read_secret(path: str) -> str:
    try:
        with open(path, "rb") as stream:
            return secret_in(stream.read(_MOST_BYTES + 1), path)
    except OSError as error:
        raise UsageError("no_token", f"cannot read {path}: {error.strerror}", "Check its owner and mode.") from None


def secret_in(data: bytes, source: str) -> str:
    text = data.decode("utf-8-sig", errors="replace").strip()
    if len(data) > _MOST_BYTES or not re.fullmatch(r"[!-~]+", text):
        raise UsageError("no_token", f"{source} does not hold a token", "Put the token alone in it, saved as UTF-8.")
    return text


def gh_hosts_file() -> str:
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return os.path.abspath(os.path.join(os.environ.get("GH_CONFIG_DIR") or f"{config}/gh", "hosts.yml"))


def gh_token_in(path: str, host: str) -> str | None:
    """None if gh keeps it in the keyring."""
    with suppress(OSError, yaml.YAMLError, LookupError, TypeError), open(path, "rb") as stream:
        return str(yaml.safe_load(stream)[host]["oauth_token"])
    return None


def service_token(host: str) -> str | None:
    if path := credential(TOKEN):
        return read_secret(path)
    if not (path := credential(GH_HOSTS)):
        return None
    if token := gh_token_in(path, host):
        return token
    raise UsageError("no_token", f"gh no longer has a login for {host} in its file", "Run `keyrun runner add` again.")
