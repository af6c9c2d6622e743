import pytest

GENERATE = r"""
for name in $(cat list); do
    echo "task(name = 'case:$name', kind = 'test', run = 'cat gen/stamp cases/$name',
               inputs = ['cases/$name'], deps = ['generate', 'tool'])"
done >gen/tasks.star
"""


@pytest.fixture
def growing(repo):
    source = """
        task(name = "generate", run = "mkdir gen; echo s >gen/stamp; bash generate.sh",
             inputs = ["list", "generate.sh"], outputs = ["gen"], emits = "gen/tasks.star")
        task(name = "tool", run = "true")
        task(name = "other", run = "echo other")
        check("pr", tasks = affected(["generate", "other"]))
    """
    return repo.define(source, {"generate.sh": GENERATE, "list": "a b", "cases/a": "A", "cases/b": "B", "cases/c": "C"})


def emitting(repo, text, fields=""):
    source = f'task(name = "e", run = "cp in.txt out.star", inputs = ["in.txt"], emits = "out.star", {fields})'
    return repo.define(source + '\ntask(name = "deploy", run = "true", level = "open")', {"in.txt": text})


def test_emitted_tasks_run_and_are_cached_like_any_other(growing):
    assert set(growing.fingerprints("generate")) == {"generate"}
    assert growing.run("generate").ran == {"generate", "tool", "case:a", "case:b"}
    assert growing.log("case:a") == "s\nA"
    assert growing.plan("generate")["counts"]["hit"] == 4
    assert growing.write({"cases/b": "new"}).run("generate").ran == {"case:b"}
    assert growing.write({"list": "a c"}).run("generate").each("status").keys() == {
        "generate",
        "tool",
        "case:a",
        "case:c",
    }
    assert growing.keyrun("repro", "case:c", "--", "ls", "cases").text == "c\n"


def test_they_join_their_emitters_checks_and_their_failure_fails_it(growing):
    base = growing.commit()
    growing.write({"cases/a": "edited"})
    assert growing.run("pr", "--base", base).ran == {"generate", "tool", "case:a", "case:b"}
    growing.write({"generate.sh": GENERATE.replace("cat gen", "false gen")})
    assert growing.run("pr", "--base", base, status=1).task("case:a")["verdict"] == "code"


def test_an_emitted_task_can_be_a_target(growing):
    assert growing.run("case:b").ran == {"generate", "tool", "case:b"}
    error = growing.error("run", "case:bb")
    assert (error["code"], error["hint"]) == ("unknown_target", 'Did you mean "case:b"?')


@pytest.mark.parametrize(
    ("text", "fields", "code"),
    [
        ('task(name = "t", run = "true", level = "open")', "", "bad_emit"),
        ('task(name = "t", run = "true", level = "declared")', "", "bad_emit"),
        ('task(name = "t", run = "true", level = "declared", hosts = ["b.test"])', 'level = "declared"', "bad_emit"),
        ('task(name = "t", run = "true", deps = ["deploy"])', "", "bad_emit"),
        ('task(name = "deploy", run = "true", level = "open")', "", "bad_emit"),
        ('check("c", tasks = [])', "", "bad_emit"),
        ('task(name = "e", run = "true")', "", "duplicate_name"),
        ('task(name = "t", run = "true", deps = ["gone"])', "", "unknown_task"),
        ('task(name = "t" run = "true")', "", "syntax"),
    ],
)
def test_an_emitted_task_cannot_exceed_its_emitter_and_mistakes_name_their_line(repo, text, fields, code):
    error = emitting(repo, f"\n{text}", fields).error("run")
    assert (error["code"], error["path"], error["line"], error["source_line"]) == (code, "out.star", 2, text)


def test_the_quota_bounds_number_and_depth(repo):
    error = emitting(repo, '[task(name = "t%d" % n, run = "true") for n in range(10001)]').error("run")
    assert (error["code"], "10,000" in error["message"]) == ("limit", True)

    again = (
        """echo "task(name = 'n$1', run = 'bash again.sh $(($1 + 1))', inputs = ['again.sh'], emits = 'out')" >out"""
    )
    repo.define('task(name = "n0", run = "bash again.sh 1", inputs = ["again.sh"], emits = "out")', {"again.sh": again})
    error = repo.error("run")
    assert (error["code"], '"n4"' in error["message"]) == ("limit", True)


def test_the_lock_pins_what_emitted_tasks_need(repo, channel, unique):
    channel.publish(unique, "1.0")
    emitting(repo, f'task(name = "t", run = "{unique}", toolchains = [toolchain("{unique}")])').json("lock")
    assert repo.error("run")["code"] == "lock_outdated"
    assert unique in [pin["request"] for pin in repo.json("lock")["pins"]]
    assert repo.run().ran == {"t"}
