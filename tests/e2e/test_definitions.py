import textwrap

import pytest


def test_an_error_gives_file_line_source_and_a_next_step_before_anything_runs(repo):
    repo.define(
        """
        task(name = "build", run = "true")
        task(name = "test", run = "true", deps = ["biuld"])
        """
    )
    done = repo.keyrun("run", status=2)
    assert done.stdout == b""
    assert done.stderr == textwrap.dedent(
        """\
        error: .keyrun/ci.star:2: task "test" depends on "biuld", which is not a task
          2 | task(name = "test", run = "true", deps = ["biuld"])
        hint: Did you mean "build"?
        """
    )
    assert repo.json("runs", "list")["runs"] == []


@pytest.mark.parametrize(
    ("line", "code", "said"),
    [
        ("task(name='t', run='x', input=['a'])", "unknown_field", 'Did you mean "inputs"?'),
        ("task(name='t')", "missing_field", "task() needs run"),
        ("taks(name='t', run='x')", "unknown_name", 'Did you mean "tasks" or "task"?'),
        ("task(name='t', run='x', inputs='src')", "wrong_type", "in brackets"),
        ("task(name='t', run='x', env={'A': 1})", "wrong_type", "dict[str, str | Stamp]"),
        ("task(name='t', run='x', toolchains=['go'])", "wrong_type", '[toolchain("NAME@VERSION")]'),
        ("task(name='t',\N{NO-BREAK SPACE}run='x')", "syntax", "U+00A0 NO-BREAK SPACE"),
        ("task(name='t' run='x')", "syntax", "missing comma"),
        ("task(name='t', run='x', inputs=['src/mian.c'])", "missing_input", 'Did you mean "src/main.c"?'),
        ("task(name='t', run='x', inputs=['scr/main.c'])", "missing_input", 'Did you mean "src/main.c"?'),
        ("task(name='t', run='x', inputs=['src/main.c', '!src'])", "missing_input", "is excluded"),
        ("task(name='t', run='x', inputs=['../up'])", "bad_value", "inside the repository"),
        ("task(name='t', run='x', outputs=['/etc'])", "bad_value", "inside the repository"),
        ("task(name='t', run='x', outputs=['.'])", "bad_value", "below the root"),
        ("task(name='t', run='x', outputs=['dist/*'])", "bad_value", "without wildcards"),
        ("task(name='t', run='x', level='saeled')", "bad_value", 'Did you mean "sealed"?'),
        ("task(name='t', run='x', timeout='soon')", "bad_value", '"90s"'),
        ("task(name='t', run='x', memory='lots')", "bad_value", '"8GiB"'),
        ("task(name='t', run='x', cpus=0)", "bad_value", "from 1"),
        ("deliver('d', artifacts=['nothing'], environment='e')", "unknown_task", 'no task "nothing"'),
        ("deliver('d', artifacts=[task('t', run='x')], environment='e')", "bad_value", "has no outputs"),
        ("deliver('d', artifacts={'Web': task('t', run='x', outputs=['o'])}, environment='e')", "bad_value", "lower"),
        ("deliver('d', artifacts=[], environment='e', on='merge')", "bad_value", '"manual"'),
        (
            "deliver('d', artifacts=[task('t', run='x', outputs=['o'], level='open', secrets=['K'])], environment='e')",
            "bad_value",
            "has secrets",
        ),
        ("task(name='t', run='')", "bad_value", "run is empty"),
        ("task(name='t', run='a\\0b')", "bad_value", "NUL"),
        ("task(name='t', run='x' * 200000)", "limit", "longer than"),
        ("task(name='t#1', run='x')", "bad_value", "not a valid name"),
        ("task(name='t', run='x', toolchains=[toolchain('go 1.26')])", "bad_value", "NAME@VERSION"),
        ("task(name='t', run='x', root=oci_root('debian:12'))", "bad_value", "by digest"),
        ("task(name='t', run='x', inputs=['{1..99999999}'])", "limit", "alternatives"),
        ("task(name='ok', run='x')", "duplicate_name", "first at .keyrun/ci.star:1"),
        ("task(name='t', run='x', secrets=['A'])", "bad_value", "a sealed task cannot have secrets"),
        ("task(name='t', run='x', level='open', secrets=['LD_PRELOAD'])", "bad_value", "cannot name a secret"),
        ("check('pr', tasks=tasks() + tests('tset:*'))", "unknown_task", 'no test matches "tset:*"'),
        ("check('pr', tasks=['okk'])", "unknown_task", 'Did you mean "ok"?'),
        ("read_file('src/man.c')", "missing_file", 'Did you mean "src/main.c"?'),
        ("read_file('/etc/passwd')", "bad_value", "inside the repository"),
        ("load('//nowhere.star', 'x')", "missing_file", "no such file"),
        ("load('ci.star', 'x')", "cycle", ".keyrun/ci.star -> .keyrun/ci.star"),
        ("fail('not today')", "starlark", "not today"),
        ("time.now()", "unknown_name", '"time" is not defined'),
        ("getenv('HOME')", "unknown_name", '"getenv" is not defined'),
        ("_read_file('x')", "unknown_name", '"_read_file" is not defined'),
    ],
)
def test_mistakes_are_named_at_their_line(repo, line, code, said):
    error = repo.define(f"task(name='ok', run='true')\n{line}\n", {"src/main.c": ""}).error("plan")
    assert (error["code"], error["path"], error["line"], error["source_line"]) == (code, ".keyrun/ci.star", 2, line)
    assert said in f"{error['message']} {error['hint']}"


def test_a_cycle_prints_its_path(repo):
    repo.define("\n".join(f"task(name='{a}', run='true', deps=['{b}'])" for a, b in ("xa", "ab", "bc", "ca")))
    assert repo.error("plan")["message"] == "tasks depend on each other: a -> b -> c -> a"


def test_a_misspelt_target_and_missing_definitions(repo):
    assert repo.error("run")["code"] == "no_definitions"
    assert repo.define("task(name='build', run='true')").error("run", "bulid")["hint"] == 'Did you mean "build"?'


def test_ignored_definitions_and_an_empty_check_are_named(repo):
    repo.define("task(name='t', run='false')\ncheck('pr', tasks=tests())", {".gitignore": ".*"})
    assert repo.error("run")["hint"] == "Git ignores .keyrun/ci.star. Add it with `git add -f`."
    assert 'check "pr" has no task' in repo.write({".gitignore": ""}).keyrun("run", "pr").stderr


def test_typed_macros_load_from_the_repository_and_errors_point_into_them(repo):
    rules = """
load(":names.star", "PREFIX")
def copy(name: str, deps: list[Task] = []) -> Task:
    return task(name = PREFIX + name, run = "true", deps = deps)
"""
    files = {"tools/rules.star": rules, "tools/names.star": "PREFIX = 'copy:'"}
    repo.define("load('//tools/rules.star', 'copy')\ncopy('b', [copy('a')])", files)
    assert repo.plan().each("state") == {"copy:a": "run", "copy:b": "pending"}
    error = repo.define("load('//tools/rules.star', 'copy')\ncopy(1)").error("plan")
    assert (error["code"], error["path"], error["line"]) == ("wrong_type", ".keyrun/ci.star", 2)
    error = repo.define("load('//tools/rules.star', 'copy')\ncopy('*')").error("plan")
    assert (error["code"], error["path"], error["line"]) == ("bad_value", "tools/rules.star", 4)


def test_a_file_that_is_also_loaded_defines_its_tasks_once(repo):
    repo.define("load('lib.star', 'lib')\ntask(name='app', run='true', deps=[lib])")
    repo.write({".keyrun/lib.star": "lib = task(name='lib', run='true')"})
    assert list(repo.plan().each("state")) == ["lib", "app"]


def test_cached_definitions_follow_all_that_they_read(repo):
    repo.define(
        """
        load("//lib.star", "SUFFIX")
        [task(name = path + read_file("VERSION").strip() + SUFFIX, run = "true") for path in glob("pkg/*/m")]
        print("evaluated")
        """,
        {"lib.star": "SUFFIX = ''", "VERSION": "1\n", "pkg/a/m": ""},
    )

    def planned():
        done = repo.keyrun("plan", "--json")
        return [task["task"] for task in done.json["tasks"]], "evaluated" in done.stderr

    assert planned() == (["pkg/a/m1"], True)
    repo.write({"README": "", "pkg/a/m": "its content is not read"})
    assert planned() == (["pkg/a/m1"], False)
    repo.write({"VERSION": "2\n"})
    assert planned() == (["pkg/a/m2"], True)
    repo.write({"pkg/b/m": ""})
    assert planned() == (["pkg/a/m2", "pkg/b/m2"], True)
    repo.write({"lib.star": "SUFFIX = '!'"})
    assert planned() == (["pkg/a/m2!", "pkg/b/m2!"], True)


def test_glob_and_read_file_see_the_planned_tree(repo):
    repo.define("task(name = read_file('name') + str(len(glob('*.c', exclude=['b*']))), run = 'true')")
    first = repo.write({"name": "old", "a.c": "", "b.c": ""}).commit()
    repo.write({"name": "new", "c.c": ""})
    assert list(repo.plan().each("state")) == ["new2"]
    assert list(repo.plan("--rev", first).each("state")) == ["old1"]


def test_literal_is_never_a_glob(repo):
    repo.write({"app/[id].ts": "", "app/i.ts": "", "!important": ""})
    listed = repo.shell("find . -type f | sort", "inputs = [literal('app/[id].ts'), literal('!important')]")
    assert listed.split() == ["./!important", "./app/[id].ts"]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.rstrip(),
        lambda text: text.replace(b")\n", b")  \n\n"),
    ],
    ids=["bom", "crlf", "no final newline", "trailing spaces"],
)
def test_files_as_editors_save_them_give_the_same_key(repo, save):
    text = 'x = 1  # é\ntask(name = "t", run = """\necho a\necho b\n""")\n'.encode()
    clean = repo.write({".keyrun/ci.star": text}).key()
    assert repo.write({".keyrun/ci.star": save(text)}).key() == clean


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_another_encoding_is_named(repo, encoding):
    error = repo.write({".keyrun/ci.star": "# é\n".encode(encoding)}).error("plan")
    assert (error["code"], error["path"], error["hint"]) == ("not_utf8", ".keyrun/ci.star", "Save it as UTF-8.")


@pytest.mark.parametrize(
    "source",
    [
        "def f():\n  for a in range(1000000000):\n    for b in range(1000000000):\n      pass\nf()",
        "[max(range(2000000000)) for _ in range(100)]",
        "def f(): f()\nf()",
        "x = 'a' * 2000000000",
        "def f():\n  x = [1]\n  for _ in range(60):\n    x = x + x\nf()",
        "x = " + "[" * 200_000 + "]" * 200_000,
        "x = " + "+".join(["y"] * 300_000),
        "[task(name = str(n), run = 'true') for n in range(10000000)]",
        "[task(name = str(n), run = 'x' * 90000) for n in range(10000)]",
    ],
    ids=["loop", "built-in", "recursion", "string", "doubling", "brackets", "sum", "many tasks", "large tasks"],
)
def test_unbounded_definitions_are_refused(repo, source):
    error = repo.write({".keyrun/ci.star": source}).error("plan")
    assert (error["code"], error["path"]) == ("limit", ".keyrun/ci.star")


def test_the_largest_graph_is_accepted(repo):
    repo.define("[task(name = str(n), run = 'true') for n in range(50000)]")
    assert repo.plan("49999")["counts"]["tasks"] == 1


def test_a_long_chain_needs_no_recursion(repo):
    repo.define("[task(name = str(n), run = 'true', deps = [str(n + 1)] if n < 2999 else []) for n in range(3000)]")
    assert repo.plan()["counts"]["pending"] == 2999
