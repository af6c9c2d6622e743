"""@actions/cache, the library behind actions/cache and the setup actions."""

import hashlib
import json
from dataclasses import dataclass

from tests.support.clients.base import Client, Result
from tests.support.clients.install import NODE_MODULES, program

SCRIPT = """import * as cache from "@actions/cache";
import { createHash } from "node:crypto";
import { mkdirSync, writeFileSync } from "node:fs";

const { salt, size, key, restoreKeys } = JSON.parse(process.argv[2]);
const available = cache.isFeatureAvailable();
const matched = available ? await cache.restoreCache(["out"], key, restoreKeys) : undefined;
let saved = false;
if (!matched) {
  writeFileSync("../worked", "");
  mkdirSync("out", { recursive: true });
  writeFileSync("out/salt", salt);
  writeFileSync("out/noise", createHash("shake256", { outputLength: size }).update(salt).digest());
  saved = available && (await cache.saveCache(["out"], key)) !== -1;
}
writeFileSync("report.json", JSON.stringify({ matched: matched ?? null, saved }));
process.exit(0); // as actions/cache does, or idle connections would keep it waiting
"""


@dataclass
class ActionsResult(Result):
    matched_key: str | None
    saved: bool
    salt: str
    """Of the client that made the files."""


class _Actions(Client):
    """Clients that are given a `key` or `restore_keys` can restore each other's files, if `size` is the same."""

    on_path = ("node",)  # zstd is beside it

    def __init__(self, folder, size=1024, key=None, restore_keys=()):
        super().__init__(folder)
        self.size, self.key, self.restore_keys = size, key or self.salt, restore_keys

    def files(self):
        return {"cache.mjs": SCRIPT, "node_modules": NODE_MODULES}

    def variables(self, temporary):
        return {"GITHUB_WORKSPACE": self.project, "RUNNER_TEMP": temporary}

    def command(self):
        options = {"salt": self.salt, "size": self.size, "key": self.key, "restoreKeys": list(self.restore_keys)}
        return ["env", self.protocol, program("node"), "cache.mjs", json.dumps(options)]

    def result(self, output):
        restored, report = self.is_restored(output), json.loads((self.project / "report.json").read_text())
        salt = (self.project / "out/salt").read_text()
        may_be_shared = restored and (self.key != self.salt or self.restore_keys)
        assert salt == self.salt or may_be_shared, f"out/salt is wrong:\n{output}"
        is_whole = (self.project / "out/noise").read_bytes() == hashlib.shake_256(salt.encode()).digest(self.size)
        assert is_whole, f"out/noise is wrong:\n{output}"
        return ActionsResult(restored, output, report["matched"], report["saved"], salt)


class ActionsV1(_Actions):
    protocol = "--unset=ACTIONS_CACHE_SERVICE_V2"


class ActionsV2(_Actions):
    protocol = "ACTIONS_CACHE_SERVICE_V2=true"
