"""npm's registries, scopes and tokens."""

import os
import re
import shutil
from base64 import b64decode
from contextlib import suppress

from keyrun.egress.messages import BadSetting
from keyrun.egress.settings.common import Registry, basic, config_home, home, read_text, registry

_CREDENTIALS = (":_authToken", ":_auth", ":_password")


def npm_options(*of_project: str) -> dict[str, str]:
    from_env = {}
    for name, value in sorted(os.environ.items()):
        if name.lower().startswith("npm_config_") and value:
            key = name[len("npm_config_") :]
            from_env[key if key.startswith("//") else key.lower()] = value
    node = shutil.which("node")
    prefix = from_env.get("prefix") or (os.path.dirname(os.path.dirname(os.path.realpath(node))) if node else "")
    paths = [from_env["globalconfig"]] if "globalconfig" in from_env else ["/etc/npmrc", f"{prefix}/etc/npmrc"]
    options: dict[str, str] = {}
    for path in (*paths, config_home("pnpm/rc"), from_env.get("userconfig") or home(".npmrc"), *of_project):
        for key, value in re.findall(r"(?m)^[ \t]*([^\s;#=][^=\n]*?)[ \t]*=[ \t]*(.*?)[ \t]*$", read_text(path)):
            quoted = re.fullmatch(r"""(["'])(.*)\1""", value)
            options[_expanded(key)] = _expanded(quoted[2] if quoted else re.split("[;#]", value)[0].strip())
    return options | from_env


class NpmSettings:
    def __init__(self) -> None:
        self._options = options = npm_options()
        self._by_scope = {
            key.removesuffix("registry").removesuffix(":"): self.registry(url)
            for key, url in options.items()
            if url and re.fullmatch(r"(@[^:]+:)?registry", key)
        }
        with_tokens = {key.rpartition(":")[0] for key in options if key[:2] == "//" and key.endswith(_CREDENTIALS)}
        self.configured = list(self._by_scope.values())
        """With those that only have a token here: the repository's own .npmrc then names them."""
        for address in sorted(with_tokens):
            with suppress(BadSetting):
                self.configured.append(self.registry(f"https:{address}"))

    def for_package(self, name: str) -> Registry | None:
        return self._by_scope.get(name.partition("/")[0] if name.startswith("@") else "") or self._by_scope.get("")

    def registry(self, url: str) -> Registry:
        plain = registry(url, "registry for npm")
        return Registry(plain.url, self.authorization(plain.url) or plain.authorization)

    def authorization(self, url: str) -> str | None:
        """From the longest prefix that has any."""
        address = url.partition(":")[2].partition("?")[0]
        while len(address) > len("//"):
            if token := self._options.get(f"{address}:_authToken"):
                return f"Bearer {token}"
            if pair := self._options.get(f"{address}:_auth"):
                return f"Basic {pair}"
            if password := self._options.get(f"{address}:_password"):
                return basic(self._options.get(f"{address}:username", ""), os.fsdecode(b64decode(password + "==")))
            address = re.sub(r"([^/]+|/)$", "", address)
        return None


def _expanded(text: str) -> str:
    return re.sub(r"\$\{([^${}?]+)\??\}", lambda match: os.environ.get(match[1], ""), text)
