"""Compilers' caches: what is shared between keys, and what must never be."""

import json

import pytest

from tests.support.repo import GATE, at_gate, finish

GO = 'toolchains = [toolchain("go@1.26")], caches = ["go-build"], inputs = ["**", "!.keyrun"]'

CHECK = """\
package app

import (
\t_ "container/ring"
\t"os"
\t"testing"
)

func TestData(t *testing.T) {
\tif data, _ := os.ReadFile("testdata/answer"); string(data) != Answer {
\t\tt.Fatalf("got %s", data)
\t}
}
"""


def entries(repo):
    return {path.name for path in repo.home.glob("caches/*/**/*") if path.is_file()}


def adding(name, letter, then="true"):
    """Lists the entries that it finds, and adds one as sccache would."""
    script = f"(cd $SCCACHE_DIR; find . -type f | sort; mkdir -p a/b; echo {letter} > a/b/{letter * 64}); {then}"
    return f'task(name = "{name}", run = {json.dumps(script)}, caches = ["sccache"], timeout = "60s")\n'


@pytest.mark.usefixtures("compiled_go_library")
def test_go_compiles_only_what_changed_and_never_trusts_file_times(locked):
    repo = locked.define(
        f'task(name = "test", kind = "test", run = "go test -x -vet=off ./... 2>&1 | cut -c-200", {GO})',
        {
            "go.mod": "module app\n\ngo 1.26\n",
            "app_test.go": CHECK,
            "testdata/answer": "no",
            "yes.go": '//go:build !other\n\npackage app\n\nconst Answer = "ok"\n',
            "non.go": '//go:build  other\n\npackage app\n\nconst Answer = "no"\n',
        },
    )
    repo.run(status=1)
    assert " -p container/ring " in repo.log("test"), "this part of the standard library was not compiled yet"

    repo.write({"testdata/answer": "ok"}).run()
    assert "/compile " not in repo.log("test"), "the failed run's work was kept"

    # Each of these edits keeps the file's size, and in a sandbox its time.
    repo.write({"testdata/answer": "ko"}).run(status=1)
    assert "got ko" in repo.log("test")
    swapped = {
        "yes.go": '//go:build  other\n\npackage app\n\nconst Answer = "ok"\n',
        "non.go": '//go:build !other\n\npackage app\n\nconst Answer = "no"\n',
    }
    repo.write({**swapped, "testdata/answer": "ok"}).run(status=1)
    log = repo.log("test")
    assert " -p app " in log and " -p container/ring " not in log and " -p runtime " not in log
    assert not {"trim.txt", "testexpire.txt", "README"} & entries(repo)


def test_cgo_sees_a_change_to_a_header_outside_its_package(repo):
    script = 'echo "$GODEBUG" "$CGO_CPPFLAGS"'
    fields = 'caches = ["go-build"], inputs = ["include"], env = {"GODEBUG": "panicnil=1", "CGO_CPPFLAGS": "-DOWN"}'
    first = repo.write({"include/a.h": "1"}).shell(script, fields)
    assert first.startswith("panicnil=1,goindex=0 -DOWN -D")
    assert repo.write({"include/notes.txt": ""}).shell(script, fields) == first
    assert repo.write({"include/a.h": "2"}).shell(script, fields) != first


@pytest.mark.usefixtures("compiled_go_library")
def test_cgo_sees_a_change_to_what_it_includes_whatever_its_ending(locked):
    main = 'package main\n\n// #include "../shared/all.def"\nimport "C"\n\nfunc main() { println(C.N) }\n'
    repo = locked.write({"go.mod": "module app\n", "p/p.go": main, "shared/all.def": '#include "table"\n'})
    script, fields = (
        'echo "$CGO_CPPFLAGS"; go run ./p',
        GO.replace("toolchains = [", 'toolchains = [toolchain("gcc"), '),
    )
    first = repo.write({"shared/table": "#define N 1\n"}).shell(script, fields)
    assert first.endswith("\n1\n")
    assert repo.write({"shared/notes": ""}).shell(script, fields) == first
    assert repo.write({"shared/table": "#define N 2\n"}).shell(script, fields).endswith("\n2\n")


def test_entries_come_from_tasks_that_ended_by_themselves_and_stay_while_one_runs(locked):
    repo = locked
    junk = f"cd $SCCACHE_DIR; echo > server.lock; ln -s /etc/hostname a/b/{'d' * 64}; rm -f a/b/{'a' * 64}; false"
    repo.define(adding("first", "a")).run()
    repo.define(adding("failing", "b", junk) + adding("slow", "c", "sleep 60").replace('"60s"', '"1s"')).run(status=1)
    assert entries(repo) == {"a" * 64, "b" * 64}

    repo.keyrun("repro", "failing", "--", "bash", "-c", f"cd $SCCACHE_DIR/a/b; cat {'b' * 64} > {'e' * 64}")
    other_tools = adding("other", "f").replace("caches", 'toolchains = [toolchain("git")], caches')
    repo.define(other_tools).run()
    assert repo.log("other") == ""

    repo.define(adding("held", "1", f"{GATE}; cat $SCCACHE_DIR/a/b/{'a' * 64}") + adding("beside", "2"))
    held = repo.start("run", "held")
    release = at_gate(repo)
    repo.run("beside")
    repo.keyrun("gc", "--max-size", "0")
    release()
    finish(held)
    assert repo.log("held").endswith("\na\n")
    assert entries(repo) == {letter * 64 for letter in "ab12"}

    assert repo.json("gc")["size_after"] >= 4 * 4096
    repo.keyrun("gc", "--max-size", "0")
    assert list((repo.home / "caches").iterdir()) == []
