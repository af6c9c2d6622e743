"""Manifests, lockfiles, Dockerfiles and source files, through discovery and the rules that read them."""

import marshal
from contextlib import suppress

import pytest

from keyrun.define.analysis import bazel, mentions
from keyrun.define.analysis.docker import context, stages, syntax
from keyrun.define.analysis.go import sources as go
from keyrun.define.analysis.js import sources as js
from keyrun.define.analysis.python import sources as python
from keyrun.define.analysis.rust import sources as rust
from keyrun.define.values import Invalid
from keyrun.model.errors import DefinitionError
from tests.fuzz.mutation import as_bytes, files_in, fuzzed, sample, written_in
from tests.fuzz.trees import discovered, tree_in

REPOSITORIES = [sample(f"{name}.txt") for name in ("go", "rust", "npm", "pnpm", "uv", "pip", "docker", "bazel")]
FILES = [each for repository in REPOSITORIES for each in files_in(repository).items()]
SOURCES = [text for path, text in FILES if path.endswith((".go", ".rs", ".ts", ".js", ".py", ".bazel", ".bzl"))]


def changed(name, old, new):
    assert old in sample(f"{name}.txt")
    return sample(f"{name}.txt").replace(old, new, 1)


# Left as they were, the long ones took minutes or all memory.
LONG, DIGITS = 400_000, "9" * 5000
FOUND = [
    changed("bazel", "user.bazelrc", "a/" * 2000),
    changed("bazel", "8.1.0", DIGITS),
    changed("go", "go 1.24\n", f"go 1.{DIGITS}\n"),
    changed("rust", '"sparse+https://registry.test/index/"', "1"),
    changed("rust", "sparse+https://registry", "git+https://[registry"),
    changed("npm", '"~": ', "a" * LONG + ', "~": '),
    changed("npm", '"workspaces": [', '"workspaces": [' + "[" * 700 + "]" * 700 + ", "),
    changed("pnpm", '- "p/**"', "- &a0 p/a" + "".join(f"\n  - &a{n + 1} [*a{n}, *a{n}]" for n in range(40))),
    changed("uv", "version = 1\n", f"version = {DIGITS}\n"),
    changed("uv", "\n3.12\n", f"\n3.{DIGITS}\n"),
    changed("uv", '"dep"\nversion = "1.0"', '"dep"\nversion = [1]'),
    changed("uv", '{ registry = "https://registry.test/simple" }', "{a = [1]}"),
    changed("pip", '">=3.9"', "1.5"),
    changed("pip", "\"os_name == 'nt'\"", "[1]"),
    changed("pip", "      package_dir", "[" * 2000),
    changed("pip", "NEEDS = ", "".join(f"A{n + 1} = A{n} + A{n}\n" for n in range(40)) + "A0 = []\nNEEDS = A40 + "),
    changed("docker", "WORKDIR", "ENV A=$A$A\n" * 50 + "WORKDIR"),
    changed("docker", "dockerfile:1", "dockerfile:1" + " " * LONG + "x" + "\n" * LONG),
]
FOUND_IN_SOURCES = [
    'image = "data:' + "abcdefg/" * (LONG // 16) + '"',
    'token = "a.' + "b" * LONG + '-"',
    "\n" * (LONG // 2),
    f"Path(__file__).parents[{DIGITS}].glob('*')",
]


def tasks_in(data):
    return discovered(tree_in(data))


@pytest.mark.parametrize("repository", REPOSITORIES, ids=lambda text: text.split()[1])
def test_the_samples_reach_the_rules(repository):
    assert tasks_in(as_bytes(repository))


@fuzzed(REPOSITORIES, *FOUND, inputs=60)
def test_a_repository_gives_tasks_or_an_error_in_its_definitions(data):
    with suppress(DefinitionError, Invalid):
        tasks_in(data)


@fuzzed(SOURCES, *FOUND_IN_SOURCES)
def test_a_scanner_of_source_files_never_fails_and_can_be_stored(text):
    for scan in (go.scan, rust.scan, js.scan, python.scan, bazel.scan, mentions.path_literals, mentions.programs):
        found = scan(text)
        assert marshal.loads(marshal.dumps(found)) == found


@fuzzed([files_in(sample("docker.txt"))["Dockerfile"], *written_in("unit/test_dockerfiles.py", "FROM ")])
def test_a_dockerfile(text):
    with suppress(DefinitionError):
        file = syntax.dockerfile(text, "Dockerfile")
        stages.needed_stages(file, {"A": "b"}, "", "amd64")


@fuzzed([files_in(sample("docker.txt"))[".dockerignore"]], "[+--]", "[0---9]")
def test_a_dockerignore_file(text):
    with suppress(DefinitionError):
        rules = context.ignore_rules(text, ".dockerignore")
        assert context.is_ignored(rules, "src/a" * 8) in (True, False)
