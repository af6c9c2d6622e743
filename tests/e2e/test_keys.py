"""What makes a miss, what does not, and the reason given. The rhythm is: run, change one thing, look."""

import os

import pytest

from keyrun.toolchains.host import host_platform
from tests.support.repo import GATE, Report, at_gate, finish

PIPELINE = """
    schema = task(name = "schema", run = "mkdir gen; grep -hv '^#' api/*.txt > gen/schema",
                  inputs = ["api/*.txt"], outputs = ["gen"])
    task(name = "client", run = "cat gen/schema client.txt > client.out", deps = [schema],
         inputs = ["client.txt"], outputs = ["client.out"])
"""
FILES = {"api/user.txt": "user\n", "client.txt": "client\n", "README.md": "hello\n"}


def test_a_second_run_and_an_unrelated_edit_are_hits(repo):
    first = repo.define(PIPELINE, FILES).run()
    assert first.ran == {"schema", "client"}
    assert first.reasons("schema") == [("new", "schema")]
    assert repo.run().each("source") == {"schema": "hit", "client": "hit"}
    assert repo.write({"README.md": "edited"}).run().each("key") == first.each("key")


def test_an_edit_names_the_file_and_the_upstream_task(repo):
    repo.define(PIPELINE, FILES).run()
    plan = repo.write({"api/user.txt": "admin\n"}).plan()
    assert plan["counts"] == {"tasks": 2, "hit": 0, "joined": 0, "to_run": 1, "pending": 1}
    assert (plan.task("client")["state"], plan.task("client")["key"]) == ("pending", None)
    for report in (plan, repo.run()):
        assert report.reasons("schema") == [("input", "api/user.txt")]
        assert report.reasons("client") == [("upstream", "schema")]
    assert repo.output("client", "client.out") == "admin\nclient\n"


def test_trap_15_equal_outputs_stop_the_wave(repo):
    # https://github.com/moonrepo/moon/issues/2508
    before = repo.define(PIPELINE, FILES).plan()
    repo.run()
    assert repo.write({"api/user.txt": "# a comment\nuser\n"}).run().ran == {"schema"}
    assert repo.plan().task("client")["fingerprint"] != before.task("client")["fingerprint"]


def test_a_fingerprint_is_known_before_any_run_and_is_never_a_key(repo):
    before = repo.define(PIPELINE, FILES).plan().each("fingerprint")
    keys = repo.run().each("key")
    assert repo.plan().each("fingerprint") == before
    assert not set(before.values()) & set(keys.values())


def test_trap_1_a_rename_misses_and_leaves_no_old_output(repo, tmp_path):
    # https://github.com/nrwl/nx/issues/23106
    repo.define("task(name='t', run='cp -r src out', inputs=['src'], outputs=['out'])", {"src/foo.ts": "x"})
    repo.commit()
    repo.run()
    repo.git("mv", "src/foo.ts", "src/bar.ts")
    assert repo.run().reasons("t") == [("input", "src/bar.ts"), ("input", "src/foo.ts")]
    repo.keyrun("outputs", "t", "--to", tmp_path / "to")
    assert os.listdir(tmp_path / "to/out") == ["bar.ts"]


@pytest.mark.parametrize("pattern", [".env", "*", "**/*env"])
def test_trap_4_a_dotfile_is_an_ordinary_input(repo, pattern):
    # https://github.com/moonrepo/moon/issues/481
    repo.define(f"task(name='t', run='cat .env', inputs=['{pattern}'])", {".env": "A=1"}).run()
    assert repo.write({".env": "A=2"}).run().reasons("t") == [("input", ".env")]
    assert repo.log("t") == "A=2"


@pytest.mark.parametrize("pattern", ["gen/api.ts", "gen", "gen/*.ts", "gen/**"])
def test_trap_5_an_ignored_input_is_refused(repo, pattern):
    # https://github.com/vercel/turborepo/issues/1308
    repo.define(f"task(name='t', run='true', inputs=['{pattern}'])", {".gitignore": "gen/\n", "gen/api.ts": "x"})
    error = repo.error("run")
    assert (error["code"], error["line"]) == ("missing_input", 1)
    assert "ignored by git" in error["message"]


def test_a_glob_that_matches_nothing_is_never_silent(repo):
    done = repo.define("task(name='t', run='true', inputs=['src/*.rs'])").keyrun("run")
    assert '.keyrun/ci.star:1: task "t": "src/*.rs" matches no file' in done.stderr


def test_trap_6_a_name_that_git_would_quote(repo):
    # https://github.com/vercel/turborepo/pull/10844
    repo.define(
        """
        task(name='app', run='cat app/*', inputs=['app/*.ts'])
        task(name='lib', run='true', inputs=['lib'])
        check('pr', tasks=affected(tasks()))
        """,
        {"app/테스트.ts": "1", 'app/a "b"\n.ts': "", "lib/x": ""},
    )
    base = repo.commit()
    repo.run()
    report = repo.write({"app/테스트.ts": "2"}).run("pr", "--base", base)
    assert report.each("source") == {"app": "ran"}
    assert report.reasons("app") == [("input", "app/테스트.ts")]


def test_trap_7_a_name_that_is_not_utf8(repo, tmp_path):
    # https://github.com/vercel/turborepo/pull/12826
    name = os.fsdecode(b"a/caf\xe9.txt")
    repo.define(
        """
        task(name='a', run='cp -r a out', inputs=['a/*.txt'], outputs=['out'])
        task(name='b', run='cat b/x', inputs=['b'])
        """,
        {name: "1", "a/other": "", "b/x": "x"},
    )
    assert repo.run().ran == {"a", "b"}
    assert "input a/caf\\udce9.txt changed" in repo.write({name: "2"}).keyrun("run").text
    repo.keyrun("outputs", "a", "--to", tmp_path / "to")
    assert os.listdir(os.fsencode(tmp_path / "to/out")) == [b"caf\xe9.txt"]


def test_trap_8_only_declared_variables_are_seen_and_they_are_in_the_key(repo):
    # https://github.com/vercel/turborepo/issues/14059
    definition = "task(name='t', run='echo ${API_URL-unset}', env=%s)"
    repo.define(definition % "{}").using(API_URL="staging").run()
    assert repo.using(API_URL="prod").run("--rerun").reasons("t") == [("uncached", "rerun")]
    assert repo.log("t") == "unset\n"
    for value in ("staging", "prod"):
        assert repo.define(definition % {"API_URL": value}).run().reasons("t") == [("env", "API_URL")]
        assert repo.log("t") == f"{value}\n"


def test_trap_10_a_lower_timeout_does_not_replay_the_old_pass(repo):
    # https://github.com/bazelbuild/bazel/issues/30576
    repo.define("task(name='t', run='sleep 1', timeout='10m')").run()
    report = repo.define("task(name='t', run='sleep 1', timeout='100ms')").run(status=1)
    assert report.reasons("t") == [("setting", "timeout")]
    assert report.task("t")["failure_kind"] == "TIMEOUT"


def test_trap_12_line_endings_give_one_key_and_the_hashed_bytes(repo):
    # https://github.com/vercel/turborepo/issues/9616
    files = {".gitattributes": "*.txt text eol=crlf\n", "a.txt": "one\r\ntwo\r\n"}
    repo.define("task(name='t', run='cat a.txt', inputs=['a.txt'])", files)
    before = repo.key()
    repo.commit()
    assert before == repo.key() == repo.key("--rev", "HEAD") == repo.clone("other").key()
    repo.run()
    assert repo.log("t") == "one\ntwo\n"


def test_trap_13_only_the_executable_bit_counts(repo):
    # https://github.com/moby/buildkit/issues/4374
    repo.define("task(name='t', run='stat -c %a d d/a d/b; umask', inputs=['d'])", {"d/a": "", "d/b": ""})
    keys = set()
    for umask in (0o002, 0o022, 0o077):
        (repo.path / "d/a").chmod(0o666 & ~umask)
        (repo.path / "d/b").chmod(0o777 & ~umask)
        fresh = repo.using(KEYRUN_HOME=repo.home.with_name(f"home-{umask}"))
        keys.add(fresh.run(umask=umask).task("t")["key"])
        assert fresh.log("t").split() == ["755", "644", "755", "0022"]
    assert len(keys) == 1
    (repo.path / "d/a").chmod(0o755)
    assert fresh.run().task("t")["reasons"] == [{"kind": "input", "name": "d/a", "detail": "its mode changed"}]


def test_trap_14_clones_share_keys_and_results(repo):
    # https://github.com/nrwl/nx/issues/7692
    repo.define(PIPELINE, FILES).commit()
    keys = repo.run().each("key")
    other = repo.clone("else where")
    assert other.run().each("source") == {"schema": "hit", "client": "hit"}
    assert other.using(KEYRUN_HOME=repo.home.with_name("other-home")).run().each("key") == keys


def test_trap_16_an_edit_during_the_run_reaches_neither_task_nor_result(repo):
    # https://github.com/bazelbuild/bazel/issues/3360
    repo.define(f"task(name='t', run='{GATE}; cp in out', inputs=['in'], outputs=['out'])", {"in": "old"})
    process = repo.start("run", "--json")
    release = at_gate(repo)
    repo.write({"in": "new"})
    release()
    ran_under = Report(finish(process).json).task("t")["key"]
    assert repo.output("t", "out") == "old"
    assert repo.plan().each("state") == {"t": "run"}
    assert repo.write({"in": "old"}).key() == ran_under


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"run": "'true '"}, ("command", "run")),
        ({"workdir": "'sub'"}, ("setting", "workdir")),
        ({"cpus": "2"}, ("setting", "cpus")),
        ({"memory": "'1GiB'"}, ("setting", "memory")),
        ({"retries": "1"}, ("setting", "retries")),
        ({"outputs": "['a']"}, ("setting", "outputs")),
        ({"reports": "['junit.xml']"}, ("setting", "reports")),
        ({"services": "[service(run = 'true')]"}, ("setting", "services")),
        ({"inputs": "['a', 'b']"}, ("input", "b")),
        ({"root": f"oci_root('example.invalid/a@sha256:{'0' * 64}')"}, ("toolchain", "oci_root")),
    ],
)
def test_each_field_is_in_the_key_and_is_named(repo, fields, reason):
    def define(**changed):
        merged = {"run": "'true'", "inputs": "['a']"} | changed
        return repo.define(f"task(name='t', {', '.join(map('='.join, merged.items()))})", {"a": "", "b": ""})

    define().run()
    plan = define(**fields).plan()
    assert (plan.task("t")["state"], plan.reasons("t")) == ("run", [reason])


def test_name_kind_location_and_spelling_only_describe(repo):
    repo.define("task(name='a', run='true', inputs=['d'], timeout='1h')", {"d/x": "", "d/y": ""}).run()
    repo.define("").write(
        {".keyrun/z.star": "\n\ntask(name='b', kind='test', run='true', inputs=['./d/y', 'd/x*'], timeout='60m')"}
    )
    assert repo.run().each("source") == {"b": "hit"}


def test_a_whole_folder_costs_one_tree_id(repo):
    repo.define("task(name='t', run='true', inputs=['src/**'])", {"src/a": "", "src/deep/b": ""}).commit()
    repo.run()
    inputs = repo.json("explain", "t")["manifest"]["task"]["inputs"]
    assert inputs == {"src": ["40000", repo.git("rev-parse", "HEAD:src")]}


def test_a_key_does_not_depend_on_history(repo):
    repo.define("task(name='t', run='cat a', inputs=['a'])", {"a": "1"}).commit()
    repo.run()
    repo.write({"a": "2"}).commit()
    repo.run()
    repo.write({"a": "1"}).commit()
    assert repo.run().ran == set()


def test_only_passes_are_reused_and_failures_stay_as_evidence(repo):
    first = repo.define("task(name='t', run='echo broken; exit 3')").run(status=1)
    second = repo.run(status=1)
    assert (second.ran, second.reasons("t")) == ({"t"}, [("failed_before", "t")])
    assert repo.keyrun("logs", "t", "--run", first["run"]).text == "broken\nkeyrun: exit status 3\n"


def test_a_pass_that_needed_a_retry_stays_flaky(repo):
    script = f"test ! -e left-over; touch left-over; {GATE}; test -e pass"
    process = repo.define(f"task(name='t', run='{script}', retries=2)").start("run", "--json")
    at_gate(repo)()
    release = at_gate(repo)
    (workspace,) = repo.home.glob("sessions/*/task-*/files")
    (workspace / "pass").touch()
    release()
    for report in (Report(finish(process).json), repo.run()):
        assert (report.task("t")["status"], report.task("t")["flaky"]) == ("PASSED", True)
    assert repo.json("explain", "t")["execution"]["attempts"] == 2
    assert "flaky:  t" in repo.keyrun("run").text


def test_open_tasks_run_only_when_named_and_are_never_reused(repo):
    repo.define(
        """
        task(name='sealed', run='true')
        task(name='deploy', run='true', level='open')
        """
    )
    assert repo.run().ran == {"sealed"}
    for _ in range(2):
        report = repo.run("deploy")
        assert (report.ran, report.reasons("deploy")) == ({"deploy"}, [("uncached", "open")])


def test_of_two_passes_the_older_is_reused(repo):
    repo.define("task(name='t', run='head -c8 /dev/urandom | od -x > out', outputs=['out'])").run()
    first = repo.output("t", "out")
    repo.run("--rerun")
    assert repo.output("t", "out") != first
    repo.run()
    assert repo.output("t", "out") == first


def test_golden_keys(repo, unavailable):
    """These change only with the manifest's version, the sandbox contract or the built-in root."""
    if host_platform() != "linux/amd64":
        unavailable("the built-in root is pinned for linux/amd64 only")
    assert repo.define(PIPELINE, FILES).run().each("key") == {
        "schema": "de5df0d3e33fd05ad7b2d396b4db148bd6344f29b003e6204085cce2142e301e",
        "client": "4ea7ad3dbf888d2d483495120901fa52ddf96ded11b32a4f1f228e049a31e454",
    }
