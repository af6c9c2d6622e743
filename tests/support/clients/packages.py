"""Real package managers, against the registries of a site from tests.support.mirrored."""

import json
import subprocess
import sys
import uuid

from keyrun.store.folders import remove_tree
from tests.support import js
from tests.support.clients.install import program
from tests.support.repo import Repo


class Project:
    """It depends on one new package. Each run starts with an empty home, and with only what would be committed."""

    def __init__(self, repo, tool):
        self.repo, self.site, self.name = repo, repo.site, f"p{uuid.uuid4().hex[:10]}"
        self.files, self.lockfile, self.lock, self.install = getattr(self, tool.replace(" ", "_"))()

    def npm(self):
        self.upstream, self.published = self.site.npm, self.site.npm.publish(f"@acme/{self.name}", "1.0.0")
        manifest = json.dumps({"name": "app", "dependencies": {self.published.name: "^1"}})
        check = f"node -e 'require(\"{self.published.name}\")'"
        return {"package.json": manifest}, "package-lock.json", "npm install", f"npm ci && {check}"

    def pnpm(self, pnpm="pnpm"):
        files, *_, install = self.npm()
        return (
            files,
            "pnpm-lock.yaml",
            f"{pnpm} install",
            install.replace("npm ci", f"{pnpm} install --frozen-lockfile"),
        )

    def old_pnpm(self):
        return self.pnpm(f"node {js.FOLDER}/node_modules/{js.PROGRAMS['pnpm']}")

    def pip(self):
        self.upstream, self.published = self.site.pypi, self.site.pypi.publish(self.name, "1.0")
        install = f"{sys.executable} -m pip install --target lib {self.name} && test -f lib/{self.name}.py"
        return {}, None, install, install

    def uv(self):
        self.pip()
        manifest = f'[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.11"\ndependencies = ["{self.name}"]'
        return {"pyproject.toml": manifest}, "uv.lock", "uv sync", f"uv run --locked python -c 'import {self.name}'"

    def go(self):
        self.upstream, self.published = self.site.go, self.site.go.publish(f"example.test/Acme/{self.name}", "v1.0.0")
        files = {"go.mod": f"module app\n\ngo 1.21\n\nrequire {self.published.name} v1.0.0\n"}
        files["app.go"] = f'package app\n\nimport _ "{self.published.name}"\n'
        return files, "go.sum", "go mod tidy", "go build ./..."

    @property
    def fetches(self):
        return self.upstream.requests.count(self.published.path)

    def run(self, script, prefix=(), env=None):
        home, folder = self.repo.folder / "user", self.repo.folder / "project"
        for each in (home, folder):
            remove_tree(str(each))
            each.mkdir()
        Repo(folder, {}).write(self.files)
        path = ":".join([*(str(program(name).parent) for name in ("pnpm", "node", "uv", "go")), "/usr/bin:/bin"])
        own = {"PATH": path, "HOME": str(home), "UV_PYTHON": sys.executable, "UV_PYTHON_DOWNLOADS": "never"}
        own |= dict.fromkeys(("npm_config_audit", "npm_config_update_notifier", "pnpm_config_update_notifier"), "false")
        own |= {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "GOTOOLCHAIN": "local", "GOFLAGS": "-modcacherw"}
        own |= {"npm_config_fetch_retries": "0"}
        env = own | self.site.client_env | (env or {})
        done = subprocess.run([*prefix, "sh", "-c", script], cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return (folder / self.lockfile).read_text() if self.lockfile else None
