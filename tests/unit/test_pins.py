"""Lockfiles, in each tool's formats and as people save them."""

import json

import pytest

from keyrun.egress.pins import Pins
from keyrun.model.files import FILE, File

A, B = "a" * 64, "b" * 64
URL = "https://mirror.test/@s/p/-/p-1.0.0.tgz"
WHEEL = "my_lib-1.0-py3-none-any.whl"
NPM = ("npm", "@s/p", "1.0.0", ["sha512-AA=="])
PYPI = ("pypi", "my-lib", WHEEL, [f"sha256:{A}"])
ENTRY = {"version": "1.0.0", "resolved": URL, "integrity": "sha1-BB== sha512-AA=="}

LOCKFILES = [
    (
        "uv.lock",
        f'[[package]]\nname = "my-lib"\nwheels = [{{url = "https://m.test/{WHEEL}", hash = "sha256:{A}"}}]',
        *PYPI,
    ),
    ("a/poetry.lock", f'[[package]]\nname = "My_Lib"\nfiles = [{{file = "{WHEEL}", hash = "sha256:{A}"}}]', *PYPI),
    (
        "pylock.dev.toml",
        f'[[packages]]\nname = "my-lib"\n[[packages.wheels]]\nname = "{WHEEL}"\nhashes.sha256 = "{A}"',
        *PYPI,
    ),
    (
        "requirements/dev.txt",
        f'# --hash=sha256:0\nMy.Lib[x]==1.0 ; os_name == "posix" \\\n'
        f"  --hash=sha256:{A} \\\n  --hash sha256:{B}  # via\n",
        *("pypi", "my-lib", "1", [f"sha256:{A}", f"sha256:{B}"]),
    ),
    ("package-lock.json", json.dumps({"packages": {"": {}, "node_modules/x/node_modules/@s/p": ENTRY}}), *NPM),
    ("package-lock.json", json.dumps({"packages": {"node_modules/alias": ENTRY | {"name": "@s/p"}}}), *NPM),
    ("npm-shrinkwrap.json", json.dumps({"dependencies": {"x": {"dependencies": {"@s/p": ENTRY}}}}), *NPM),
    ("pnpm-lock.yaml", "---\na: b\n---\npackages:\n  '@s/p@1.0.0':\n    resolution: {integrity: sha512-AA==}\n", *NPM),
    ("pnpm-lock.yaml", "packages:\n  /@s/p@1.0.0(react@18.0.0):\n    resolution: {integrity: sha512-AA==}\n", *NPM),
    ("pnpm-lock.yaml", "packages:\n  /@s/p/1.0.0_react@18.0.0:\n    resolution: {integrity: sha512-AA==}\n", *NPM),
    (
        "yarn.lock",
        f'# yarn lockfile v1\n\n"@s/p@^1", "@s/p@1":\n  version "1.0.0"\n  resolved "{URL}#00"\n'
        "  integrity sha512-AA==\n"
        '  dependencies:\n    version "^2"\n',
        *NPM,
    ),
    ("yarn.lock", f'"al@npm:@s/p@1":\n  version "1.0.0"\n  resolved "{URL}#ab"\n', "npm", "@s/p", "1.0.0", ["sha1:ab"]),
    (
        "bun.lock",
        '{\n// note\n"packages": {"al": ["@s/p@1.0.0", "", {"a": "//,}",}, "sha512-AA=="],\n"w": ["w@workspace:w"],},}',
        *NPM,
    ),
    ("package.json", '{"packageManager": "pnpm@9.1.0+sha512.abc"}', "npm", "pnpm", "9.1.0", ["sha512:abc"]),
    (
        "go.work.sum",
        "m.test/A v1.0.0 h1:zip=\nm.test/A v1.0.0/go.mod h1:mod=\n",
        "go",
        "m.test/A",
        "v1.0.0.mod",
        ["h1:mod="],
    ),
    (
        "Cargo.lock",
        f'[[package]]\nname = "Top"\nversion = "1.0.0"\nsource = "registry+https://index.test"\nchecksum = "{A}"\n',
        *("crates", "top", "1.0.0", [f"sha256:{A}"]),
    ),
]


def part(files):
    listed = [File(path, FILE, path) for path in files]
    return listed, lambda wanted: ([files[file.path].encode()] for file in wanted)


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["clean", "windows"])
@pytest.mark.parametrize(
    ("path", "text", "ecosystem", "package", "item", "checksums"), LOCKFILES, ids=lambda v: str(v)[:20]
)
def test_a_lockfile_pins_its_files(saved, path, text, ecosystem, package, item, checksums):
    pins = Pins([part({path: saved(text)})], pytest.fail)
    assert pins.of(ecosystem, package, item) == dict.fromkeys(checksums, path)


def test_only_the_lockfiles_that_the_task_sees_count():
    def lock(integrity):
        return json.dumps({"packages": {"node_modules/@s/p": ENTRY | {"integrity": integrity}}})

    output = part(
        {"package-lock.json": lock("sha512-output"), "node_modules/x/package-lock.json": lock("sha512-shipped")}
    )
    pins = Pins([output, part({"package-lock.json": lock("sha512-covered")})], pytest.fail)
    assert list(pins.of("npm", "@s/p", "1.0.0")) == ["sha512-output"]
    assert list(pins.at("npm", "https://MIRROR.test:443/%40s/p/-/p-1.0.0.tgz")[1]) == ["sha512-output"]


def test_a_forks_tarball_does_not_pin_the_registrys_package():
    fork = "https://forge.test/fork.tgz"
    pins = Pins(
        [part({"package-lock.json": json.dumps({"packages": {"node_modules/p": ENTRY | {"resolved": fork}}})})], print
    )
    assert pins.at("npm", fork) and not pins.of("npm", "p", "1.0.0")


@pytest.mark.parametrize(
    ("ecosystem", "path", "text", "said"),
    [
        ("pypi", "uv.lock", "version = 1\n<<<<<<< HEAD\n", "line 2"),
        ("npm", "pnpm-lock.yaml", "a: b\nc: d: e\n", "line 2"),
        ("npm", "package-lock.json", "[]", "not laid out"),
        ("go", "go.sum", "m v1 h1:a\n=======\n", "line 2"),
    ],
)
def test_a_broken_lockfile_pins_nothing_and_is_named(ecosystem, path, text, said):
    notes = []
    assert Pins([part({path: text})], notes.append).packages(ecosystem) == {}
    (note,) = notes
    assert note.startswith(path) and said in note
