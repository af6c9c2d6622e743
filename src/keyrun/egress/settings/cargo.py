"""Cargo's source replacement, named registries and tokens."""

import os
import re
from typing import Any

from keyrun.egress.messages import BadSetting
from keyrun.egress.settings.common import Registry, home, laid_out, read_toml, registry


def cargo_file(name: str) -> dict[str, Any]:
    path = os.path.join(os.environ.get("CARGO_HOME") or home(".cargo"), name)
    return read_toml(path if os.path.isfile(path) else f"{path}.toml")


class CargoSettings:
    @laid_out("config.toml or credentials.toml for cargo")
    def __init__(self) -> None:
        config, credentials = cargo_file("config"), cargo_file("credentials")
        self._sources = config.get("source", {})
        self._indexes = {name: table.get("index", "") for name, table in config.get("registries", {}).items()}
        spellings = {_variable(name): name for name in self._indexes}
        for variable, value in os.environ.items():
            if match := re.fullmatch(r"CARGO_REGISTRIES_(\w+)_INDEX", variable):
                self._indexes[spellings.get(match[1], match[1].lower().replace("_", "-"))] = value
        self._tokens = {
            _variable(name): table["token"]
            for document in (config, credentials)
            for name, table in document.get("registries", {}).items()
            if "token" in table
        }
        self.named = {name: self._sparse(name, url) for name, url in self._indexes.items() if url[:7] == "sparse+"}

    @laid_out("config.toml for cargo")
    def replacement(self) -> Registry | None:
        """What stands in for the default registry."""
        chain = ["crates-io"]
        while (name := self._sources.get(chain[-1], {}).get("replace-with")) and name not in chain:
            chain.append(name)
        if len(chain) == 1:
            return None
        url = self._sources.get(chain[-1], {}).get("registry") or self._indexes.get(chain[-1], "")
        if not url.startswith("sparse+"):
            raise BadSetting(f'cargo\'s source "{chain[-1]}" on this machine is not a sparse registry')
        return next((named for name, named in self.named.items() if self._indexes[name] == url), None) or self._sparse(
            chain[-1], url
        )

    def _sparse(self, name: str, url: str) -> Registry:
        token = os.environ.get(f"CARGO_REGISTRIES_{_variable(name)}_TOKEN") or self._tokens.get(_variable(name))
        return registry(url.removeprefix("sparse+"), f'registry "{name}" for cargo', token)


def _variable(name: str) -> str:
    return name.upper().replace("-", "_")
