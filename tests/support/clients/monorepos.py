"""Turborepo and Nx."""

import json

from tests.support.clients.base import Client
from tests.support.clients.install import NODE_MODULES, program

STEP = "touch ../worked && mkdir -p out && cp salt out/salt"


class Turbo(Client):
    on_path = ("node",)

    def files(self):
        package = {"name": "app", "packageManager": "npm@11.0.0", "scripts": {"build": STEP}}
        return {
            "package.json": json.dumps(package),
            "package-lock.json": json.dumps({"name": "app", "lockfileVersion": 3, "packages": {"": {"name": "app"}}}),
            "turbo.json": json.dumps({"tasks": {"build": {"inputs": ["salt"], "outputs": ["out/**"]}}}),
            ".npmrc": "update-notifier=false\n",
            "salt": self.salt,
        }

    def variables(self, temporary):
        return {"TURBO_TELEMETRY_DISABLED": "1", "TURBO_NO_UPDATE_NOTIFIER": "1"}

    def command(self):
        return [program("turbo"), "run", "build"]


class Nx(Client):
    on_path = ("node",)

    def files(self):
        build = {"command": STEP, "cache": True, "inputs": ["{workspaceRoot}/salt"]}
        build["outputs"] = ["{workspaceRoot}/out"]
        return {
            "package.json": json.dumps({"name": "workspace"}),
            "nx.json": json.dumps({"analytics": False}),
            "app/project.json": json.dumps({"name": "app", "targets": {"build": build}}),
            "salt": self.salt,
            # One link, so that what nx writes to node_modules stays in the project.
            "node_modules/nx": NODE_MODULES / "nx",
        }

    def variables(self, temporary):
        quiet = {"NX_DAEMON": "false", "NX_NO_CLOUD": "true", "NX_TUI": "false"}
        return quiet | {"NX_ISOLATE_PLUGINS": "false", "NX_SKIP_NATIVE_FILE_CACHE": "true"}  # for speed

    def command(self):
        return [program("node"), program("nx"), "run", "app:build"]
