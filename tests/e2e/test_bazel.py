"""Bazel, with conda-forge's build and a registry on loopback; and what can be checked of Buck2 without it."""

import base64
import hashlib
import json

import pytest

from tests.support.servers import serve, tar

# Bazel's built-in rules depend on these modules, which only its public registry has. These stand in for them.
BUILT_IN = ("apple_support", "buildozer", "platforms", "protobuf", "rules_cc", "rules_java", "rules_license")
BUILT_IN += ("rules_python", "rules_shell", "zlib")
# It ends before an optimizing compiler could pay for itself.
SHORT_LIVED_JVM = "startup --host_jvm_args=-XX:TieredStopAtLevel=1\n"
CONSTRAINTS = """package(default_visibility = ["//visibility:public"])
constraint_setting(name = "setting")
[constraint_value(name = name, constraint_setting = ":setting") for name in {}]
"""
RULE = """def _check(ctx):
    script = "#!/bin/sh\\ngrep -x hello %s || ! echo 'no greeting'" % ctx.file.src.short_path
    ctx.actions.write(ctx.outputs.executable, script)
    return [DefaultInfo(runfiles = ctx.runfiles([ctx.file.src]))]

greeting_test = rule(_check, test = True, attrs = {"src": attr.label(allow_single_file = True)})
"""
COPYING = """def _copy(ctx):
    ctx.execute(["cp", "-r", str(ctx.workspace_root) + "/lib/.", "."])
    ctx.file("BUILD", 'exports_files(glob(["*"]))')

copy = repository_rule(_copy)
"""


def workspace(registry):
    options = [f"--registry={registry}", "--host_platform=//:here", "--incompatible_autoload_externally="]
    options += [f"--override_module={name}=%workspace%/stubs/{name}" for name in BUILT_IN]
    return {f"stubs/{name}/MODULE.bazel": f'module(name = "{name}")\n' for name in BUILT_IN} | {
        "stubs/platforms/os/BUILD": CONSTRAINTS.format(["windows", "linux"]),
        "stubs/platforms/host/BUILD": "",
        "stubs/platforms/host/constraints.bzl": "HOST_CONSTRAINTS = []\n",
        "stubs/rules_shell/shell/BUILD": "",
        "stubs/rules_shell/shell/sh_binary.bzl": "def sh_binary(name, **_):\n    native.filegroup(name = name)\n",
        ".bazelignore": "stubs",
        ".bazelrc": "".join(f"common {option}\n" for option in options) + SHORT_LIVED_JVM,
        ".bazelversion": "9.0.0\n",
        "MODULE.bazel": 'module(name = "app")\n',
        "rule.bzl": RULE,
        "BUILD": 'load(":rule.bzl", "greeting_test")\nplatform(name = "here")\n'
        'greeting_test(name = "own", src = glob(["*.md"])[0])\n',
        "greeting.md": "hello\n",
    }


def publish(folder, port):
    module = 'module(name = "words", version = "1.0")\n'
    files = {"MODULE.bazel": module.encode(), "BUILD": b'exports_files(["word"])\n', "word": b"hello\n"}
    archive = tar(files, "w:gz")
    integrity = f"sha256-{base64.b64encode(hashlib.sha256(archive).digest()).decode()}"
    (place := folder / "modules/words/1.0").mkdir(parents=True)
    (folder / "words.tar.gz").write_bytes(archive)
    (folder / "bazel_registry.json").write_text("{}")
    (place.parent / "metadata.json").write_text('{"versions": ["1.0"]}')
    (place / "MODULE.bazel").write_text(module)
    source = {"url": f"http://127.0.0.1:{port}/words.tar.gz", "integrity": integrity}
    (place / "source.json").write_text(json.dumps(source))


@pytest.mark.slow_clients
def test_bazel_downloads_once_and_tests_sealed(locked, tmp_path):
    with serve(tmp_path / "registry") as port:
        publish(tmp_path / "registry", port)
        files = workspace(f"http://127.0.0.1:{port}")
        files["MODULE.bazel"] += 'bazel_dep(name = "words", version = "1.0")\n'
        files["BUILD"] += 'greeting_test(name = "theirs", src = "@words//:word")\n'
        repo = locked.write(files)
        run = repo.run()
    assert run.ran == {"download:.:bazel", "test:."}
    assert "2 tests pass" in repo.log("test:.")
    assert repo.run().ran == set()

    failed = repo.write({"greeting.md": "goodbye\n"}).run(status=1)
    assert (failed.ran, failed.task("test:.")["failure_kind"]) == ({"test:."}, "TEST")
    assert "no greeting" in repo.log("test:.")
    assert "1 test passes and 1 fails" in repo.log("test:.")


def test_a_workspace_with_its_own_repository_rule_downloads_with_its_real_sources(locked, tmp_path):
    with serve(tmp_path / "registry") as port:
        publish(tmp_path / "registry", port)
        files = workspace(f"http://127.0.0.1:{port}") | {"copy.bzl": COPYING, "lib/word.md": "hello\n"}
        files["MODULE.bazel"] += 'copy = use_repo_rule("//:copy.bzl", "copy")\ncopy(name = "copied")\n'
        files["BUILD"] += 'greeting_test(name = "copy", src = "@copied//:word.md")\n'
        repo = locked.write(files)
        repo.run()
    assert "2 tests pass" in repo.log("test:.")
    assert repo.moved_by({"lib/word.md": "goodbye\n"}) == {"download:.:bazel", "test:."}


def test_a_workspace_in_a_folder_that_downloads_nothing(locked):
    files = workspace("file://%workspace%/registry") | {"registry/bazel_registry.json": "{}"}
    files["BUILD"] = 'platform(name = "here")\nfilegroup(name = "all_files", srcs = ["greeting.md"])\n'
    files["MODULE.bazel"] += 'local_path_override(module_name = "lib", path = "../.lib")\n'
    repo = locked.write({f"my app/{path}": text for path, text in files.items()} | {".lib/MODULE.bazel": ""})
    plan = repo.plan()
    assert plan.each("kind") == {"build:my app": "build"}
    assert repo.write({"outside": ""}).key() == plan.task("build:my app")["key"]
    assert repo.write({".lib/BUILD": ""}).key() != plan.task("build:my app")["key"]


def test_what_cannot_be_sealed_or_supplied_is_said(locked):
    tested = 'sh_test(name = "t")\n'
    repo = locked.write({"a/MODULE.bazel": "", "a/BUILD": tested, "a/.bazelversion": "\ufeff9.0.0\r\n"})
    repo.write({"b/WORKSPACE": "", "b/.bazelversion": "last_green\n", "c/.buckconfig": "", "c/BUCK": tested})
    done = repo.keyrun("run", "--json")
    assert done.json["tasks"] == []
    assert "Run `keyrun run test:a`" in done.stderr
    assert 'bazel_build(name = "bazel", workdir = "b", toolchains = [host()])' in done.stderr
    assert 'buck2_test(name = "buck2", workdir = "c", toolchains = [host()])' in done.stderr
    assert repo.plan("*").each("kind") == {"test:a": "test"}


def test_buck2_is_started_in_its_project(repo, channel):
    """A stand-in toolchain prints its name: no build of Buck2 can be installed."""
    channel.publish("buck2", "1.0")
    load = 'load("@keyrun//buck2:v1", "buck2_test")\n'
    files = {"p/.buckconfig": "", "p/cell/.buckconfig": "", "p/lib/BUCK": "", "outside": ""}
    repo.define(f'{load}buck2_test(name = "t", workdir = "p/cell", toolchains = [toolchain("buck2")])', files)
    assert (repo.run().ran, repo.log("t")) == ({"t"}, "buck2 1.0\n")
    assert repo.write({"outside": "edit"}).run().ran == set()
    assert repo.write({"p/lib/BUCK": "# edit"}).run().ran == {"t"}
    assert "host()" in repo.define(f'{load}buck2_test(name = "t", workdir = "p")').error("plan")["message"]
