"""What all ecosystems share: discover(), override(), init, and the fields that rules are made of."""

import pytest

GO_TEST = 'package p\nimport "testing"\nfunc TestIt(t *testing.T) {}\n'


@pytest.fixture
def project(locked):
    return locked.write(
        {
            ".go-version": "1.26\n",
            "go.mod": "module m\ngo 1.26\n",
            "a/a_test.go": GO_TEST,
            "a/data.txt": "",
            "b/b_test.go": GO_TEST,
            "config.json": "",
        }
    )


def test_with_a_file_tasks_are_discovered_only_where_it_asks(project):
    found = project.fingerprints()
    assert set(found) == {"test:a", "test:b", "warm:."}
    assert set(project.define('task(name = "own", run = "true")').fingerprints()) == {"own"}
    project.define('task(name = "own", run = "true", deps = ["test:a"])\ndiscover()\ncheck("pr", tasks = tests())')
    assert project.fingerprints().items() > found.items()
    assert set(project.fingerprints("pr")) == {"test:a", "test:b", "warm:."}
    assert set(project.define('discover(exclude = ["./b/"])').fingerprints()) == {"test:a"}
    assert project.define('discover(only = ["rust"])').plan()["tasks"] == []
    assert project.define('discover(only = ["golang"])').error("plan")["line"] == 1

    error = project.define('discover()\ntask(name = "test:a", run = "true")').error("plan")
    assert (error["code"], error["line"]) == ("duplicate_name", 2)
    assert "override" in error["hint"]


def test_init_writes_the_same_keys_and_replaces_nothing(project):
    walks = GO_TEST + 'var _ = filepath.Walk("..", nil)\n'
    project.write(
        {"b/b_test.go": walks, "Cargo.toml": '[package]\nname = "r"', "rust-toolchain": "1.96", "src/lib.rs": ""}
    )
    before = project.plan().each("key")
    assert project.json("init", "--dry-run")["written"] is False
    assert not (project.path / ".keyrun/ci.star").exists()
    assert set(project.json("init")["tasks"]) == set(before)
    assert project.plan().each("key") == before
    written = (project.path / ".keyrun/ci.star").read_text()
    assert 'go_test(name = "test:a", packages = ["./a"], toolchains = GO)\n' in written
    assert project.error("init")["code"] == "already_defined"
    assert (project.path / ".keyrun/ci.star").read_text() == written


def test_what_init_wrote_runs_and_hits_what_discovery_ran(locked):
    crate = {"Cargo.toml": '[package]\nname = "r"', "rust-toolchain": "1.96", "src/lib.rs": "#[test] fn it() {}"}
    assert locked.write(crate).run().ran == {"test:."}
    locked.keyrun("init")
    assert locked.run().each("source") == {"test:.": "hit"}
    assert locked.write({"src/lib.rs": "#[test] fn it() { panic!() }"}).run(status=1).ran == {"test:."}


def test_two_ecosystems_in_one_folder_get_distinct_names(project):
    project.write({"p_test.go": GO_TEST, "Cargo.toml": '[package]\nname = "r"', "rust-toolchain": "1.96"})
    assert {"test:.:go", "test:.:rust"} < set(project.fingerprints())


def test_a_run_that_found_no_test_says_so(repo):
    error = repo.write({"Makefile": "test:\n"}).error("run")
    assert error["code"] == "no_definitions"
    assert "no test" in error["message"]
    done = repo.define('discover()\ntask(name = "build", run = "true")').keyrun("run")
    assert "NO TEST WAS FOUND" in done.stderr
    assert "NO TEST WAS FOUND" in done.text.splitlines()[-2]
    assert "NO TEST WAS FOUND" in repo.run()["notes"][0]


def test_override_changes_adds_and_skips(project):
    assert project.moved_by({".keyrun/ci.star": 'discover()\noverride("test:*", timeout = "1m")'}) == {
        "test:a",
        "test:b",
    }
    project.define('override("test:a", extra_inputs = ["config.json", "!a/data.txt"])\ndiscover()')
    assert project.moved_by({"config.json": "1"}) == {"test:a"}
    assert project.moved_by({"a/data.txt": "1"}) == set()
    project.define('discover()\noverride("*", skip = True)\noverride("test:b", skip = False)')
    assert set(project.fingerprints()) == {"test:b"}
    project.define("""
        discover()
        override("test:a", run = "echo $GOPROXY $X; ls; cat go.mod", env = {"X": "1"}, inputs = ["config.json"])
    """).run("test:a")
    assert project.log("test:a") == "off 1\nconfig.json\ngo.mod\nmodule m\ngo 1.26\n"


@pytest.mark.parametrize(
    ("call", "code", "words"),
    [
        ('override("tset:a", skip = True)', "unknown_task", 'Did you mean "test:a"'),
        ('override("test:a", timout = "1m")', "unknown_field", 'Did you mean "timeout"'),
        ('override("test:a", inputs = "a")', "wrong_type", "brackets"),
        ('override("test:a", timeout = "soon")', "bad_value", "duration"),
        ('override("test:a", extra_inputs = ["gone"])', "missing_input", "gone"),
        (
            'override("test:a", skip = True); task(name = "t", run = "true", deps = ["test:a"])',
            "unknown_task",
            "skipped",
        ),
        ('load("@keyrun//go:v9", "go_test")', "missing_file", "@keyrun//go:v1"),
        ('load("@keyrun//go:v1", "go_test"); go_test(name = "t", packages = ["./gone"])', "missing_input", "./gone"),
        ('task(name = "t", run = "true", inputs = [text_file("a", ""), text_file("a/b", "")])', "bad_value", "a/b"),
    ],
)
def test_mistakes_name_their_line(project, call, code, words):
    error = project.define(f"discover()\n{call}").error("plan")
    assert (error["code"], error["path"], error["line"]) == (code, ".keyrun/ci.star", 2)
    assert words in error["message"] + error["hint"]


def test_a_generated_file_stands_in_for_the_real_one_also_in_repro(repo):
    source = 'task(name = "t", run = "cat d/* new/x", inputs = ["d", text_file("d/a", "%s"), text_file("new/x", "!")])'
    repo.define(source % "made", {"d/a": "real", "d/b": "+b"}).run()
    assert repo.log("t") == "made+b!"
    assert repo.write({"d/a": "edited"}).run().ran == set()
    assert repo.define(source % "other").plan().reasons("t") == [("input", "d/a")]
    assert repo.keyrun("repro", "t", "--", "cat", "d/a").text == "made"


def test_a_shared_task_is_declared_once_and_goes_with_its_last_user(repo):
    source = """
        def rule(name, word):
            made = task("make", run = "echo %s >out" % word, outputs = ["out"], shared = True)
            task(name = name, run = "cat out", deps = [made])
        rule("a", "x")
        rule("b", "x")
        rule("c", "y")
    """
    assert set(repo.define(source).fingerprints()) == {"a", "b", "c", "make", "make:2"}
    assert set(repo.define(source + '    override("[ac]", skip = True)').fingerprints()) == {"b", "make"}


def test_after_orders_tasks_and_is_in_no_key(repo):
    source = """
        task(name = "late", run = "echo late", after = %s)
        task(name = "early", run = "exit 1")
        task(name = "x", run = "echo x", after = ["y"])
        task(name = "y", run = "echo y", after = ["x"])
    """
    keys = repo.define(source % "[]").plan().each("key")
    assert repo.define(source % '["early", "absent"]').plan().each("key") == keys
    events = [line.split()[:2] for line in repo.keyrun("run", "--jobs", "4", status=1).text.splitlines()]
    assert events.index(["failed", "early"]) < events.index(["start", "late"]) < events.index(["passed", "late"])
    assert ["passed", "x"] in events
    assert ["passed", "y"] in events


def test_links_bring_their_targets_and_odd_names_stop_nothing(project):
    (project.path / "a/link").symlink_to("../config.json")
    project.write({"a/caf\udce9.txt": "", "we?rd/w_test.go": GO_TEST, "caf\udce9/c_test.go": GO_TEST})
    assert project.moved_by({"config.json": "1"}) == {"test:a"}
    assert project.moved_by({"a/caf\udce9.txt": "1"}) == {"test:a"}
    assert len([note for note in project.plan()["notes"] if "Rename" in note]) == 2


def test_a_toolchain_falls_back_to_its_second_version(repo, channel, unique):
    for version in ("1.2.1", "1.2.9", "2.0"):
        channel.publish(unique, version)
    assert repo.shell(unique, f'toolchains = [toolchain("{unique}@1.2.1||1.2")]') == f"{unique} 1.2.1\n"
    assert repo.shell(unique, f'toolchains = [toolchain("{unique}@1.2.5||1.2")]') == f"{unique} 1.2.9\n"
