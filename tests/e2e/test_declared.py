"""The declared level, with the real clients against stand-ins for the registries."""

import json

import pytest

from tests.support.registries import registries

SECRET = "s3cret-of-the-host"

PYTHON = 'toolchains = [toolchain("python@3.13"), toolchain("uv")]'
NODE = 'toolchains = [toolchain("nodejs@24")]'
GO = 'toolchains = [toolchain("go@1.26")]'
RUST = 'toolchains = [toolchain("rust@1.96")]'


@pytest.fixture
def served(locked):
    with registries(locked, SECRET) as started:
        yield started


def declared(name, script, *fields):
    return f'task(name = "{name}", level = "declared", run = {json.dumps(script)}, {", ".join(fields)})\n'


def execution(repo, task):
    return repo.json("explain", task)["execution"]


def fetches(repo, task):
    return {fetch["url"].removeprefix("http://127.0.0.1:3128"): fetch for fetch in execution(repo, task)["fetches"]}


def test_each_client_locks_online_and_then_installs_pinned_files_offline(repo, served):
    served.pypi.publish("base", "1.0")
    wheel = served.pypi.publish("Top.Level", "2.0", requires=["base"])
    served.npm.publish("base", "1.0.0")
    tarball = served.npm.publish("@acme/top", "2.0.0", dependencies={"base": "^1"})
    served.go.publish("example.test/base", "v1.0.0")
    module = served.go.publish("example.test/Top", "v1.2.0", requires={"example.test/base": "v1.0.0"})
    served.crates.publish("base", "1.0.0")
    crate = served.crates.publish("top", "2.0.0", dependencies={"base": "1"})
    manifests = {
        "pyproject.toml": '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.13"\n'
        'dependencies = ["top-level"]\n',
        "package.json": '{"name": "app", "dependencies": {"@acme/top": "2"}}',
        "go.mod": "module app\n\ngo 1.21\n",
        "main.go": 'package main\n\nimport _ "example.test/Top"\n',
        "Cargo.toml": '[package]\nname = "app"\nversion = "1.0.0"\nedition = "2021"\n[dependencies]\ntop = "2"\n',
        "src/lib.rs": "",
    }
    everything = 'inputs = ["**", "!.keyrun"]'
    locking = {
        "uv": ("uv lock", PYTHON, 'outputs = ["uv.lock"]'),
        "npm": ("npm install", NODE, 'outputs = ["package-lock.json"]'),
        "go": ("GOSUMDB=off go mod tidy", GO, 'outputs = ["go.mod", "go.sum"]'),
        "cargo": ("cargo generate-lockfile", RUST, 'outputs = ["Cargo.lock"]'),
    }
    repo.define("".join(declared(name, *fields, everything) for name, fields in locking.items()), manifests).run()
    for name in locking:
        assert execution(repo, name)["expires_at"]
        repo.keyrun("outputs", name, "--to", repo.path)
    assert module.go_sum in (repo.path / "go.sum").read_text()
    assert "http://127.0.0.1:3128/npm/@acme/top/-/top-2.0.0.tgz" in (repo.path / "package-lock.json").read_text()

    show = "; env; cat ~/.cargo/config.toml"
    installing = {
        "uv": ("uv sync --locked; .venv/bin/python -c 'import top_level, base'" + show, PYTHON),
        "npm": ('npm ci; node -e \'require("@acme/top"); require("base")\'', NODE),
        "go": ("go mod download", GO),
        "cargo": ("cargo --config 'source.crates-io.replace-with=\"keyrun-locked\"' fetch --locked", RUST),
    }
    repo.define("".join(declared(name, *fields, everything) for name, fields in installing.items())).run()
    for name, published in {"uv": wheel, "npm": tarball, "go": module, "cargo": crate}.items():
        assert execution(repo, name)["expires_at"] is None
        logged = {(fetch["sha256"], fetch["size"], fetch["pinned"]) for fetch in fetches(repo, name).values()}
        assert (published.sha256, len(published.data), True) in logged
    assert f"top-2.0.0.tgz (sha256:{tarball.sha256[:12]}" in repo.keyrun("explain", "npm").text
    assert repo.run()["counts"]["hit"] == 4

    for registry in served:
        registry.down, registry.requests = True, []
    assert repo.run("--rerun").ran == set(installing)
    assert [registry.requests for registry in served] == [[]] * 4
    stored = b"".join(path.read_bytes() for path in repo.home.rglob("*") if path.is_file())
    assert b"GOPROXY=http://127.0.0.1:3128/go" in stored
    assert SECRET.encode() not in stored and served.pypi.authorization.encode() not in stored
