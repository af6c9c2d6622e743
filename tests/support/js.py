"""Real package managers and vitest for the tests of JavaScript, downloaded beforehand and served from loopback."""

import hashlib
import json
import os
import subprocess
import tarfile
import tempfile
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / ".cache" / "npm"
PNPM, YARN, BERRY, VITEST = "10.20.0", "1.22.22", "4.9.1", "3.2.4"
_WANTED = (f"pnpm@{PNPM}", f"yarn@{YARN}", f"@yarnpkg/cli-dist@{BERRY}", f"vitest@{VITEST}")
PROGRAMS = {"pnpm": "pnpm/bin/pnpm.cjs", "yarn": "yarn/bin/yarn.js", "berry": "@yarnpkg/cli-dist/bin/yarn.js"}


def download(node):
    """Leaves them installed, and their tarballs beside them."""
    stamp = FOLDER / hashlib.sha256(repr(_WANTED).encode()).hexdigest()
    if stamp.exists():
        return
    (FOLDER / "tarballs").mkdir(parents=True, exist_ok=True)
    (FOLDER / "package.json").write_text("{}")
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"PATH": f"{Path(node).parent}:{os.environ['PATH']}", "npm_config_cache": cache}
        options = {"env": env, "check": True, "stdout": subprocess.DEVNULL}
        install = ["npm", "install", "--loglevel=error", "--no-audit", "--ignore-scripts", "--no-bin-links"]
        subprocess.run([*install, *_WANTED], cwd=FOLDER, **options)
        installed = json.loads((FOLDER / "node_modules/.package-lock.json").read_text())["packages"]
        specs = [f"{path.rpartition('node_modules/')[2]}@{entry['version']}" for path, entry in installed.items()]
        subprocess.run(["npm", "pack", "--loglevel=error", *specs], cwd=FOLDER / "tarballs", **options)
    stamp.touch()


def republish(registry):
    for path in sorted((FOLDER / "tarballs").iterdir()):
        with tarfile.open(path) as archive:
            entry = next(entry for entry in archive if entry.name.partition("/")[2] == "package.json")
            registry.upload(json.load(archive.extractfile(entry)), path.read_bytes())
