"""The declared level, with the real clients against stand-ins for the registries."""

import base64
import hashlib
import json
import sqlite3
import ssl
from contextlib import closing

import pytest

from keyrun.egress.authority import Authority
from tests.support.microvm import SLOW_IN_A_GUEST
from tests.support.registries import Published, Site, registries
from tests.support.repo import finish

SECRET = "s3cret-of-the-host"

PYTHON = 'toolchains = [toolchain("python@3.13"), toolchain("uv")]'
NODE = 'toolchains = [toolchain("nodejs@24")]'
GO = 'toolchains = [toolchain("go@1.26")]'
RUST = 'toolchains = [toolchain("rust@1.96")]'

GET = """\
import sys, urllib.error, urllib.request
for url in sys.argv[1:]:
    try:
        print(urllib.request.urlopen(url).read())
    except urllib.error.HTTPError as error:
        sys.exit(f"{error.code} {error.read().decode()}")
"""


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


@SLOW_IN_A_GUEST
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


def getting(name, *urls, then="", fields=""):
    return declared(name, f"python get.py {' '.join(urls)} {then}", PYTHON, 'inputs = ["**", "!.keyrun"]', fields)


def package_lock(*tarballs, integrity=None, host=None):
    packages = {
        f"node_modules/{tarball.name}": {
            "version": tarball.version,
            "resolved": f"{host}{tarball.path}" if host else tarball.url,
            "integrity": integrity or tarball.integrity,
            "optional": tarball.name == "optional",
        }
        for tarball in tarballs
    }
    manifest = {"name": "app"}
    for tarball in tarballs:
        field = "optionalDependencies" if tarball.name == "optional" else "dependencies"
        manifest.setdefault(field, {})[tarball.name] = tarball.version
    lock = {"name": "app", "lockfileVersion": 3, "packages": {"": manifest, **packages}}
    return {"package.json": json.dumps(manifest), "package-lock.json": json.dumps(lock)}


NPM_CI = declared("install", "npm ci; ls node_modules", NODE, 'inputs = ["package*.json"]')


@SLOW_IN_A_GUEST
def test_a_task_reaches_the_hosts_on_its_list_and_no_other_server(repo, served, tmp_path):
    authority = Authority()
    (tmp_path / "ca.pem").write_bytes(authority.certificate)
    (tmp_path / ".netrc").write_text(f"machine 127.0.0.1 login user password {SECRET}\n")
    with Site() as plain, Site(authority.context("127.0.0.1")) as secure, Site() as other:
        plain.files["/a"], secure.files["/b"], other.files["/c"] = b"plain", b"secure", b"other"
        plain.redirects = {"/to-secure": f"{secure.url}/b", "/to-other": f"{other.url}/c"}
        pinned = Published("fork", "1.0.0", "/fork.tgz", f"{plain.url}/fork.tgz", b"other")
        plain.redirects[pinned.path] = f"{other.url}/c"
        hosts = f'hosts = ["{plain.host}", "{secure.host}"]'
        post = f"import urllib.request as r; r.urlopen('{plain.url}/a', b'data')"
        definitions = [
            getting("listed", f"{plain.url}/a", f"{plain.url}/to-secure", fields=hosts),
            getting("unlisted", f"{other.url}/c", fields=hosts),
            getting("redirected", f"{plain.url}/to-other", fields=hosts),
            getting("absent", f"{plain.url}/nothing", fields=hosts),
            declared("direct", f"exec 3<>/dev/tcp/{other.host.replace(':', '/')}", hosts),
            declared("post", f'python -c "{post}" 2>/dev/null', PYTHON, hosts),
            declared("pinned", "python get.py " + pinned.url, PYTHON, 'inputs = ["get.py", "package*.json"]', hosts),
            'task(name = "sealed", run = "! env | grep -i proxy && ! (exec 3<>/dev/tcp/127.0.0.1/3128)")',
        ]
        repo = repo.define("".join(definitions), {"get.py": GET, **package_lock(pinned)}).using(
            SSL_CERT_FILE=tmp_path / "ca.pem"
        )
        report = repo.run(status=1)
        assert report.each("verdict") == {"listed": "passed", "sealed": "passed"} | dict.fromkeys(
            ("unlisted", "redirected", "absent", "direct", "post", "pinned"), "code"
        )
        assert repo.log("listed") == "b'plain'\nb'secure'\n"
        assert fetches(repo, "listed")[f"{secure.url}/b"]["sha256"] == hashlib.sha256(b"secure").hexdigest()
        for name in ("unlisted", "redirected"):
            assert repo.log(name).startswith("403 ") and repo.log(name).count(f'hosts = ["{other.host}"]') == 2
        assert "may only fetch" in repo.log("post")
        assert f'hosts = ["{other.host}"]' in repo.log("pinned") and other.requests == []
        sent = zip(plain.requests + secure.requests, plain.authorizations + secure.authorizations, strict=True)
        assert {path for path, authorization in sent if authorization} == {pinned.path}

        shell = repo.keyrun("repro", "unlisted", "--", "python", "get.py", f"{plain.url}/a")
        assert shell.text == "b'plain'\n"
        distrusting = repo.using(SSL_CERT_FILE=ssl.get_default_verify_paths().openssl_cafile)
        assert "certificate" in distrusting.run("listed", "--rerun", status=3).task("listed")["message"]


def test_tampering_is_the_machines_fault_and_a_wrong_lockfile_the_codes(repo, served):
    tarball = served.npm.publish("left", "1.0.0")
    bad = served.npm.tamper(tarball)
    repo.define(NPM_CI, package_lock(tarball))
    task = repo.run(status=3).task("install")
    assert (task["verdict"], task["failure_kind"]) == ("machine", "MACHINE")
    found = base64.b64encode(hashlib.sha512(bad).digest()).decode()
    assert all(text in task["message"] for text in ("left@1.0.0", found, tarball.integrity, "package-lock.json"))
    assert not list(repo.home.glob(f"blobs/*/{hashlib.sha256(bad).hexdigest()}"))

    served.npm.files[tarball.path] = tarball.data
    repo.write(package_lock(tarball, integrity=f"sha512-{found}"))
    assert repo.run(status=1).task("install")["verdict"] == "code"
    assert "the lockfile is wrong" in repo.log("install")


def test_every_ecosystem_refuses_a_tampered_download(repo, served):
    wheel, crate = served.pypi.publish("left", "1.0"), served.crates.publish("left", "1.0.0")
    module = served.go.publish("example.test/left", "v1.0.0")
    tampered = served.pypi.tamper(wheel), served.crates.tamper(crate), served.go.tamper(module)
    files = {
        "go.mod": "module app\n\ngo 1.21\n\nrequire example.test/left v1.0.0\n",
        "go.sum": module.go_sum,
        "Cargo.toml": '[package]\nname = "app"\nversion = "1.0.0"\n[dependencies]\nleft = "1"\n',
        "src/lib.rs": "",
    }
    scripts = {
        "uv": ("uv venv; uv pip install left", PYTHON),
        "go": ("go mod download", GO),
        "cargo": ("cargo fetch", RUST),
    }
    repo.define("".join(declared(name, *fields, 'inputs = ["**"]') for name, fields in scripts.items()), files)
    messages = repo.run(status=3).each("message")
    assert wheel.sha256 in messages["uv"] and hashlib.sha256(tampered[0]).hexdigest() in messages["uv"]
    assert crate.sha256 in messages["cargo"] and hashlib.sha256(tampered[1]).hexdigest() in messages["cargo"]
    assert module.go_sum.split()[2] in messages["go"]
    assert list((repo.home / "blobs").glob(f"*/{hashlib.sha256(tampered[2]).hexdigest()}")) == []


def test_an_outage_is_a_machine_failure_and_a_pass_during_one_is_not_reused(repo, served):
    needed, optional = served.npm.publish("needed", "1.0.0"), served.npm.publish("optional", "1.0.0")
    with Site() as elsewhere:  # where the lockfile was made
        repo.define(NPM_CI, package_lock(needed, host=elsewhere.url))
        served.npm.status = 503
        task = repo.run(status=3).task("install")
        assert task["verdict"] == "machine" and "answered 503" in task["message"] and len(served.npm.requests) > 1
        assert "503" in fetches(repo, "install")[elsewhere.url + needed.path]["error"]
        served.npm.status = 404
        assert repo.run(status=1).task("install")["verdict"] == "code"
        served.npm.status = None
        assert repo.run().task("install")["flaky"] is False

        repo.write(package_lock(needed, optional, host=elsewhere.url))
        served.npm.authorization = "Bearer another"
        repo.run()
        assert "will not be reused" in repo.log("install") and SECRET not in repo.log("install")
        assert repo.plan().reasons("install") == [("uncached", "fetch_failed")]
        served.npm.authorization = None
        assert repo.run().ran == {"install"} and repo.log("install").endswith("needed\noptional\n")
        assert repo.run().ran == set()
        assert elsewhere.requests == []


def test_an_unpinned_pass_holds_for_a_day_and_is_then_replaced(repo, served):
    served.pypi.html_only = True
    served.pypi.publish("left", "1.0")
    pip = "PYTHONPATH=$(echo /opt/toolchain/lib/python3.13/ensurepip/_bundled/pip-*.whl) python -m pip"
    repo.define(declared("install", f"{pip} download left --dest out", PYTHON, 'outputs = ["out"]')).run()
    newer = served.pypi.publish("left", "2.0")
    hit = finish(repo.using(PYTHONPROFILEIMPORTTIME=1).start("run", "--json"))
    assert hit.json["counts"]["hit"] == 1 and "egress" not in hit.stderr and "store.caches" not in hit.stderr

    with closing(sqlite3.connect(repo.home / "records.db")) as db, db:
        assert db.execute("SELECT round(expires_at - started_at) FROM executions").fetchall() == [(86400,)]
        for table in ("executions", "results"):
            db.execute(f"UPDATE {table} SET expires_at = expires_at - 86401")
    assert repo.run().reasons("install") == [("uncached", "expired")]
    assert repo.run().ran == set()
    assert fetches(repo, "install")[f"/pypi/files/left/{newer.filename}"]["pinned"] is False

    signed = json.loads(base64.b64decode(execution(repo, "install")["envelope"]["payload"]))
    log = next(repo.home.glob(f"blobs/*/{signed['predicate']['fetches']}"))
    assert json.loads(log.read_bytes()) == execution(repo, "install")["fetches"]

    assert list((repo.home / "downloads").iterdir())
    repo.keyrun("gc")
    assert list(repo.home.glob(f"blobs/*/{log.name}"))
    repo.keyrun("gc", "--max-size", "0")
    assert not list((repo.home / "downloads").iterdir()) and not list(repo.home.glob(f"blobs/*/{newer.sha256}"))


def test_cargo_uses_a_named_registry_that_the_lockfile_mentions(repo, served):
    crate = served.crates.publish("private", "1.0.0")
    source = f'source = "{served.crates.index}"\nchecksum = "{crate.sha256}"'
    files = {
        "Cargo.toml": '[package]\nname = "app"\nversion = "1.0.0"\n'
        '[dependencies]\nprivate = { version = "1", registry = "mirror" }\n',
        "Cargo.lock": 'version = 4\n[[package]]\nname = "app"\nversion = "1.0.0"\ndependencies = ["private"]\n'
        f'[[package]]\nname = "private"\nversion = "1.0.0"\n{source}\n',
        "src/lib.rs": "",
    }
    repo.define(declared("fetch", "cargo fetch --locked", RUST, 'inputs = ["**"]'), files).run()
    assert [fetch["pinned"] for fetch in fetches(repo, "fetch").values() if fetch["sha256"] == crate.sha256] == [True]
