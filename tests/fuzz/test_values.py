"""What people write in definitions, settings and labels."""

import fnmatch
import json
from contextlib import suppress
from datetime import UTC, datetime

from keyrun.ci.delivery import freezes, references
from keyrun.ci.delivery.values import Artifact
from keyrun.define import messages, values
from keyrun.define.analysis import oci
from keyrun.define.labels import Labels
from keyrun.diagnose.quarantine import Quarantine
from keyrun.egress.addresses import normalized
from keyrun.forge.clients import split_url
from keyrun.local.logs import Lines
from keyrun.model import units
from keyrun.model.errors import DefinitionError, KeyrunError, UsageError
from keyrun.pools import labels
from keyrun.toolchains import lock
from tests.fuzz.mutation import fuzzed
from tests.fuzz.trees import tree_of

OLD, NEW = (f"sha256:{digit * 64}" for digit in "01")
WEB = Artifact("web", "image", None, "reg.example/a/web", NEW)
PATHS = ["a", "src/a.c", "src/.b.c", "src/gen/x.c", "app/[id]/p.ts"]
STARLARK_ERROR = "Traceback (most recent call last):\n  * a.star:3, in <module>\nerror: No `x`\n --> a.star:3:1\n"
LOCK = {
    "version": 1,
    "platform": "linux/amd64",
    "gpu": "NVIDIA L4, 580.65.06",
    "pins": [
        {"platform": "linux/amd64", "request": "go@1", "packages": [f"conda-forge noarch/go-1-0.conda {'a' * 64}"]}
    ],
    "libraries": [{"git": "https://forge.test/a.git", "rev": "v1", "commit": "a" * 40}],
    "timings": {"test": {"seconds": 1.5, "tests": {"a": 1}}},
}


@fuzzed(["src/**/[!x]?*.{c,h}", "!{a,src/{1..3}}/", "app/[id]/*", "./src/gen"], "a/" * 510 + "b", inputs=150)
def test_a_glob_selects_files_of_the_tree(text):
    with suppress(values.Invalid):
        assert set(tree_of(dict.fromkeys(PATHS, b"")).glob(values.patterns([text]))) <= set(PATHS)


@fuzzed(["[a-c]*.?", "*[!b].c", "?.c"])
def test_a_glob_of_one_name_agrees_with_fnmatch(text):
    names = ["a.c", ".b.c", "bb.h", "é", "[a]"]
    if len(text) < 200 and not set(text) & set("/{}^") and text[:1] != "!" and text.strip("."):
        with suppress(values.Invalid):
            selected = tree_of(dict.fromkeys(names, b"")).glob(values.patterns([text]))
            assert selected == sorted(name for name in names if fnmatch.fnmatchcase(name, text) or name == text)


@fuzzed(["1.5 GiB", "500mb", "1h 30m 2.5s 10ms"])
def test_sizes_and_durations(text):
    with suppress(ValueError):
        size = units.parse_size(text)
        assert abs(units.parse_size(units.format_size(size)) - size) <= size / 20 or size > 10**15 * units.TIB
    with suppress(ValueError):
        assert units.parse_duration_ms(text) >= 0


@fuzzed(["keyrun-8c-agent-helper[bot]", "keyrun-big-2=16c, 64GiB, 1gpu, kvm"])
def test_a_pools_sizes_and_labels(text):
    labels.lane_named(text)
    with suppress(ValueError):
        machine = labels.read_machine(text)
        assert labels.read_label(machine.label("-agent")) == (machine.name, "agents")


@fuzzed(["2026-12-20T18:00+01:00..2027-01-04", "fri..Sunday"])
def test_a_freeze(text):
    with suppress(ValueError):
        freezes.covers(text, datetime(2027, 1, 1, tzinfo=UTC))


@fuzzed(
    [f"a: '{WEB.image}:v1@{OLD}' # pinned\r\nb: oci://{WEB.image}:x\ndigest: {OLD} # keyrun: web\n# {WEB.image}:1\n"]
)
def test_an_environments_file_is_pinned_and_restored_byte_for_byte(data):
    before, pinned = references.said_in(data, WEB), references.pinned(data, [WEB])
    assert [text.removeprefix("@") for text in references.said_in(pinned, WEB)] == [NEW] * len(before)
    assert references.restored(pinned, [WEB], [before]) == data


@fuzzed([json.dumps(LOCK, indent=1)], "[" * 100_000, inputs=100)
def test_the_lock_is_written_as_it_is_read(data):
    with suppress(DefinitionError):
        read = lock.parse(data)
        assert lock.parse(lock.render(read).encode()) == read


@fuzzed(["# why\ngo://api#TestList  # flaky\npy://tests/*::test_[a]*\n"])
def test_the_quarantine(text):
    with suppress(DefinitionError):
        assert ("go://api#TestList/a" in Quarantine(text, "quarantine")) in (True, False)


@fuzzed(["@https://forge.test/a/b.git//rules/a.star:v1.0", "@keyrun//go:v1", "//lib:../a.star"])
def test_a_label_of_load(text):
    with suppress(values.Invalid):
        Labels("", lambda *_: "a" * 40, ("https://",)).resolve(f"@https://forge.test/a.git//b/c.star:{'a' * 40}", text)


@fuzzed([STARLARK_ERROR], f" --> a.star:{'9' * 5000}:1")
def test_an_error_of_starlark(text):
    assert isinstance(messages.from_starlark(text, "a.star"), KeyrunError)


@fuzzed(["https://user:pass@[::1]:8443/a/%40b.git?c#d", "git@forge.test:a/b.git", "ssh://git@forge.test:22/a/b"])
def test_addresses(text):
    split_url(text)
    with suppress(ValueError):
        once = normalized(text)
        assert normalized(once) == once


@fuzzed(["10:200", ":"])
def test_a_range_of_lines(text):
    with suppress(UsageError):
        Lines.parse(text)


@fuzzed([f"registry.test:5000/a/b_c:1.2@{OLD}", "localhost/a:latest", "debian"])
def test_an_images_reference_keeps_its_digest(text):
    base = oci.base(None, text)
    assert bool(base.source) == oci.is_reference(text)
    assert base.source.partition("@")[2] == (text.partition("@")[2] if base.is_pinned else "")
