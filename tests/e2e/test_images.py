"""oci_image and Dockerfiles, with the real buildah, skopeo and crane, and a registry on loopback."""

import hashlib
import io
import json
import subprocess
import tarfile

import pytest

from keyrun.toolchains.host import host_platform
from tests.e2e.test_oci import registry, shell_layer  # noqa: F401
from tests.support.prepare import CACHE
from tests.support.registries import Site
from tests.support.servers import serve, tar

LOAD = 'load("@keyrun//oci:v1", "dockerfile_image", "oci_image")\n'


@pytest.fixture
def system(shell_layer):  # noqa: F811
    """A base with a shell and a few programs, whose /bin is a link."""
    root = next(CACHE.glob("keyrun/installed/base-*/root"))
    paths = ("usr/bin/cat", "usr/bin/chown", "usr/bin/id", "lib64/libpthread.so.0", "lib64/librt.so.1")
    links = {"bin": "usr/bin", "usr/bin/sh": "bash"}
    return (
        shell_layer
        | {path: (root / path).read_bytes() for path in paths}
        | {path: {"type": tarfile.SYMTYPE, "linkname": target} for path, target in links.items()}
    )


class Image:
    def __init__(self, repo, task, folder):
        self.digest = repo.output(task, f".keyrun/out/images/{folder}/digest").strip()
        self.layout = max(repo.path.parent.glob("outputs-*")) / ".keyrun/out/images" / folder
        self.manifest = json.loads(self.blob(self.digest))
        self.config = json.loads(self.blob(self.manifest["config"]["digest"]))["config"]
        with tarfile.open(fileobj=io.BytesIO(self.blob(self.manifest["layers"][-1]["digest"]))) as top:
            self.members = {member.name: member for member in top}
            self.files = {member.name: top.extractfile(member).read() for member in top if member.isfile()}

    def blob(self, digest):
        return (self.layout / "blobs" / digest.replace(":", "/")).read_bytes()


def test_oci_image_gives_one_digest_that_can_be_pushed_and_run(locked, registry, system, programs, tmp_path):  # noqa: F811
    base = registry.push("base", system)
    definitions = f"""{LOAD}
made = task(name = "made", run = "echo 'echo tool says $FROM_IMAGE $MODE' > tool; chmod +x tool", outputs = ["tool"])
lower = oci_image(name = "lower", base = "{base}", files = {{"/bin/": "tool"}}, deps = [made], cmd = ["old"])
oci_image(
    name = "image:app", base = lower, files = {{"/srv/it's here": "site"}}, owner = "7:8", entrypoint = ["tool"],
    env = {{"MODE": "a b"}}, labels = {{"l": "é"}}, user = "7", workdir = "/srv", ports = [80, "53/udp"],
)
"""
    repo = locked.define(definitions, {"site/a.txt": "one\n", "other": ""})
    (repo.path / "site/link").symlink_to("a.txt")
    repo.run()
    image = Image(repo, "image:app", "image-app")
    assert image.config == {
        "Entrypoint": ["tool"],
        "Env": ["FROM_IMAGE=yes", "MODE=a b"],
        "ExposedPorts": {"53/udp": {}, "80/tcp": {}},
        "Labels": {"l": "é"},
        "User": "7",
        "WorkingDir": "/srv",
    }
    assert [(name, m.uid, m.gid) for name, m in image.members.items()] == [
        ("srv", 0, 0),
        *((f"srv/it's here{name}", 7, 8) for name in ("", "/a.txt", "/link")),
    ]
    assert list(Image(repo, "lower", "lower").members) == ["usr/bin/tool"]

    elsewhere = repo.using(KEYRUN_HOME=tmp_path / "second")
    assert "image:app" in elsewhere.run().ran
    assert Image(elsewhere, "image:app", "image-app").digest == image.digest
    assert repo.write({"other": "edit"}).run().ran == set()
    assert repo.write({"site/a.txt": "two\n"}).run().ran == {"image:app"}
    assert Image(repo, "image:app", "image-app").digest != image.digest

    pushed = registry.crane("push", image.layout, f"{registry.address}/app:1")
    assert pushed == f"{registry.address}/app@{image.digest}"
    assert "PASS" in registry.crane("validate", "--remote", pushed)
    copy = [programs["skopeo"], "--insecure-policy", "copy", "--quiet", "--dest-tls-verify=false"]
    subprocess.run([*copy, f"oci:{image.layout}", f"docker://{registry.address}/again:1"], env=repo.env, check=True)
    assert registry.crane("digest", f"{registry.address}/again:1") == image.digest
    assert repo.shell("tool; cat /srv/*/link", f"root = oci_root('{pushed}')") == "tool says yes a b\none\n"


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("oci_image(name = 'i', base = 'example.org/base:1')", "REF@sha256"),
        ("oci_image(name = 'i', files = {'f': '/f'})", "no absolute path"),
        ("oci_image(name = 'i', files = {'/f': 'absent'})", "absent"),
        ("oci_image(name = 'i', files = {'/f': '../f'})", "inside the repository"),
        ("oci_image(name = 'i', ports = [70000])", "no port"),
        ("dockerfile_image(name = 'i', target = 'nope')", 'no stage "nope"'),
        ("dockerfile_image(name = 'i', file = 'absent')", 'no file "absent"'),
    ],
)
def test_mistakes_are_refused_before_anything_runs(locked, call, said):
    assert said in locked.define(LOAD + call, {"f": "", "Dockerfile": "FROM scratch\n"}).error("plan")["message"]


def test_a_dockerfile_is_discovered_and_built(locked, registry, system, tmp_path):  # noqa: F811
    pinned = registry.push("base", system).replace("@", ":2@")
    dockerfile = f"""ARG BASE={pinned}
FROM $BASE AS make
SHELL ["/bin/bash", "-c"]
COPY --chown=5:5 src /src
RUN --mount=type=bind,source=VERSION,target=/v chown 9:9 /src/a && \\
    # a comment in between
    cat /src/a /v > /made
RUN <<END
echo $FROM_IMAGE /src/* >> /made
END

FROM unused.invalid/never AS unused

FROM {registry.address}/base:2
COPY --from=make /made /made
USER 1234
RUN test -s /made
CMD ["cat", "/made"]
"""
    files = {"src/a": "a\n", "src/noise.log": "", "src/keep.log": "", "src/logs/x.log": "", "VERSION": "1\n"}
    ignore = "\ufeff**/*.log\r\n!src/keep.log\r\n"
    repo = locked.write(files | {"docker/Dockerfile": dockerfile, ".dockerignore": ignore, "README": ""})
    pull = f"pull:{registry.address}/base:2"
    assert repo.run().ran == {pull, f"pull:{pinned[:-52]}", "image:docker"}
    image = Image(repo, "image:docker", "image-docker")
    assert image.files == {"made": b"a\n1\nyes /src/a /src/keep.log /src/logs\n"}
    assert (image.config["User"], image.config["Cmd"]) == ("1234", ["cat", "/made"])
    assert not [variable for variable in image.config["Env"] if "APT" in variable]
    assert registry.crane("push", image.layout, f"{registry.address}/built:1").endswith(image.digest)

    as_saved_on_windows = "\ufeff" + dockerfile.replace("\n", "\r\n")
    repo.write({"src/noise.log": "x", "src/logs/x.log": "x", "README": "x", "docker/Dockerfile": as_saved_on_windows})
    assert repo.run().ran == set()
    assert repo.run("--rerun", "image:docker").ran == {"image:docker"}
    assert Image(repo, "image:docker", "image-docker").digest == image.digest

    registry.push("base", system | {"moved": b""})
    repo.run("--rerun", pull)
    assert repo.plan().reasons("image:docker") == [("upstream", pull)]

    repo.write({"docker/Dockerfile": dockerfile.replace("test -s /made", "echo it broke && false")})
    assert repo.run(status=1).task("image:docker")["status"] == "FAILED"
    assert "it broke" in repo.log("image:docker")


@pytest.mark.parametrize(
    "steps", ["COPY a src/**.txt /to/", "ONBUILD COPY src /to\nFROM first", "ARG D=src\nFROM first\nCOPY ${D:-a} /to/"]
)
def test_no_file_that_docker_would_copy_is_left_out(locked, steps):
    repo = locked.write({"Dockerfile": f"FROM scratch AS first\nCOPY a /\n{steps}\n", "a": "", "src/b.txt": "b"})
    repo.run()
    assert Image(repo, "image:.", "image").files["to/b.txt"] == b"b"


def test_a_base_that_copies_on_build_needs_its_files_listed(locked, registry, tmp_path):  # noqa: F811
    layer = tar({"own": b""})
    config = {"os": "linux", "architecture": host_platform().partition("/")[2], "config": {"OnBuild": ["COPY . /to"]}}
    config["rootfs"] = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
    saved = {"manifest.json": b'[{"Config": "c.json", "Layers": ["l.tar"]}]', "c.json": json.dumps(config).encode()}
    (tmp_path / "saved.tar").write_bytes(tar(saved | {"l.tar": layer}))
    registry.crane("push", tmp_path / "saved.tar", f"{registry.address}/base:1")
    repo = locked.write({"Dockerfile": f"FROM {registry.address}/base:1\n", "src/a": "a"})
    repo.run(status=1)
    assert '"ONBUILD COPY . /to"' in repo.log("image:.")
    repo.define(f'{LOAD}dockerfile_image(name = "app", inputs = ["src"])').run()
    assert Image(repo, "app", "app").files == {"to/src/a": b"a"}


def test_bases_are_never_taken_for_each_other(locked, registry):  # noqa: F811
    for name in ("my/app", "my-app"):
        registry.push(name, {"name": name.encode()})
    steps = f"COPY --from={registry.address}/my/app:1 /name /a\nCOPY --from={registry.address}/my-app:1 /name /b\n"
    repo = locked.write({"Dockerfile": f"FROM scratch\n{steps}"})
    repo.run()
    assert Image(repo, "image:.", "image").files == {"a": b"my/app", "b": b"my-app"}
    repo.write({"Dockerfile": "FROM --platform=linux/arm64 one AS a\nFROM one\nCOPY --from=a /x /x\n"})
    assert "more than one --platform" in repo.keyrun("plan", status=2).stderr


@pytest.mark.parametrize(("answer", "status"), [(404, 1), (503, 3), (None, 3)])
def test_an_open_pull_blames_the_machine_for_an_outage(locked, answer, status):
    with Site() as site:
        site.status, site.down = answer, not answer
        repo = locked.write({"Dockerfile": f"FROM {site.host}/base:1\nRUN ./install\n"})
        repo.run("pull:*", status=status)


def test_run_steps_reach_listed_hosts_through_the_proxy(locked, system, tmp_path):
    (tmp_path / "served").mkdir()
    (tmp_path / "served/file").write_text("fetched\n")
    script = """exec 3<>/dev/tcp/127.0.0.1/${HTTP_PROXY##*:}
printf 'GET http://127.0.0.1:%s/file HTTP/1.1\\r\\nHost: x\\r\\nConnection: close\\r\\n\\r\\n' $PORT >&3
cat - $SSL_CERT_FILE <&3 > /got
"""
    repo = locked.write({f"root/{path}": data for path, data in system.items() if isinstance(data, bytes)})
    for path, data in system.items():
        file = repo.path / "root" / path
        file.chmod(0o755) if isinstance(data, bytes) else file.symlink_to(data["linkname"])
    dockerfile = 'FROM base AS base\nARG PORT\nCOPY . /src\nRUN ["bash", "/src/fetch"]\n'
    with serve(tmp_path / "served") as port:
        definitions = f"""{LOAD}
base = oci_image(name = "base", files = {{"/": "root"}})
dockerfile_image(
    name = "app", bases = {{"base": base}}, build_args = {{"PORT": "{port}"}}, hosts = ["127.0.0.1:{port}"],
)
"""
        repo.define(definitions, {"Dockerfile": dockerfile, "fetch": script, ".dockerignore": "root\n"}).run()
    image = Image(repo, "app", "app")
    assert set(image.files) == {"got", "src/.dockerignore", "src/Dockerfile", "src/fetch"}
    assert b"fetched\n-----BEGIN CERTIFICATE" in image.files["got"]
    assert not [variable for variable in image.config["Env"] if "PROXY" in variable]


def test_only_what_is_sure_to_build_is_in_a_bare_run(locked):
    repo = locked.write(
        {
            "Dockerfile": "FROM scratch\nCOPY data /\n",
            "data": "",
            "web/Dockerfile": "FROM alpine:3\nRUN apk add curl\n",
            "web/Dockerfile.dev": "FROM scratch\n",
            "web/Dockerfile.j2": "{{ base }}\n",
            "web/Dockerfile.old": "FROM scratch\nCOPPY a b\n",
            "release/Dockerfile": "FROM scratch\nCOPY dist/app /\n",
            ".devcontainer/Dockerfile": "FROM scratch\nCOPY absent /\n",
        }
    )
    done = repo.keyrun("run", "--json")
    assert [(task["task"], task["status"]) for task in done.json["tasks"]] == [("image:.", "PASSED")]
    assert Image(repo, "image:.", "image").files == {"data": b""}
    for said in ("keyrun run 'image:*'", 'copies "dist/app"', '"COPPY" is not an instruction (line 2)'):
        assert said in done.stderr
    assert set(repo.plan("*").each("state")) == {"image:.", "image:web", "pull:alpine:3"}

    error = repo.write({"Dockerfile": "# one\nFROM scratch\nRUN a \\\n  b\nCOPY alone\n"}).error("plan")
    assert (error["path"], error["line"]) == ("Dockerfile", 5)


def test_a_folder_nested_too_deeply_is_refused_also_when_the_definitions_are_cached(repo):
    starlark = 'task(name = "t", run = "true")\ndiscover(only = ["docker"])'
    repo.define(starlark, {"Dockerfile": "FROM scratch\nCOPY . /\n"}).plan("t")
    repo.write({"d/" * 400 + "file": ""})
    assert repo.error("plan", "t")["code"] == "limit"
