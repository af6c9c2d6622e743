import textwrap

import pytest

from tests.support.registries import registries


def package(name, *imports, body=""):
    return f"package {name}\n" + "".join(f'import _ "{path}"\n' for path in imports) + textwrap.dedent(body)


def with_test(name, check="", *imports):
    lines = "".join(f'import "{path}"\n' for path in ("testing", *imports))
    return f"package {name}\n{lines}func TestIt(t *testing.T) {{\n{textwrap.dedent(check)}\n}}\n"


def module(path, *lines):
    return "\n".join([f"module {path}", "go 1.26", *lines, ""])


@pytest.fixture
def go(locked):
    return locked.write({".go-version": "1.26\n"})


@pytest.fixture
def workspace(go):
    return go.write(
        {
            "go.work": "go 1.26\nuse (\n\t./a // the service\n\t./shared\n)\n",
            "a/go.mod": module("example.test/a"),
            "a/top.go": package("a", "example.test/a/internal/x"),
            "a/top_test.go": with_test("a"),
            "a/internal/x/x.go": package("x", "example.test/shared"),
            "a/internal/x/x_test.go": with_test("x"),
            "a/other/other_test.go": with_test("other"),
            "a/other/testdata/fixture/go.mod": "not a module",
            "a/other/testdata/fixture/f_test.go": "not go",
            "shared/go.mod": module("example.test/shared"),
            "shared/shared.go": package("shared", "embed", body="//go:embed assets/*.txt\nvar A string"),
            "shared/shared_test.go": with_test("shared"),
            "shared/assets/a.txt": "a",
            "README.md": "",
        }
    )


def test_edges_come_from_imports_testdata_and_embedded_files(workspace):
    """Traps 29 and 30."""
    users = {"test:a", "test:a/internal/x", "test:shared"}
    assert set(workspace.fingerprints()) == users | {"test:a/other", "warm:."}
    assert "warm:." in workspace.fingerprints("test:*") and "warm:." not in workspace.fingerprints("test:a/other")
    assert workspace.moved_by({"shared/more.go": package("shared")}) == users
    assert workspace.moved_by({"shared/assets/a.txt": "b"}) == users
    assert workspace.moved_by({"shared/shared_test.go": with_test("shared", "_ = 1")}) == {"test:shared"}
    assert workspace.moved_by({"a/other/testdata/x": "1"}) == {"test:a/other"}
    assert workspace.moved_by({"README.md": "new", "a/README.md": "new"}) == set()
    assert workspace.moved_by({"a/other/new.go": package("other", "example.test/a")}) == {"test:a/other"}
    assert "test:a/other" in workspace.moved_by({"shared/more.go": package("shared", body="var B int")})


def test_a_replaced_module_is_an_input_and_not_a_download(go):
    """Trap 28."""
    go.write(
        {
            "a/go.mod": module("example.test/a", "require example.test/b v0.0.0", "replace example.test/b => ../b"),
            "a/a_test.go": with_test("a", "_ = b.B", "example.test/b"),
            "b/go.mod": module("example.test/b"),
            "b/b.go": package("b", body="var B = 1"),
        }
    )
    assert set(go.fingerprints()) == {"test:a", "build:b"}
    assert go.moved_by({"b/b.go": package("b", body="var B = 2")}) == {"test:a", "build:b"}


def test_files_that_tests_name_or_walk_are_inputs(go):
    go.write(
        {
            "go.mod": module("example.test/m"),
            "docs_test.go": with_test("m", 'filepath.Glob("*.md")'),
            "named/n_test.go": with_test("named", 'os.ReadFile(filepath.Join("..", "specs", "a.json"))'),
            "walks/w_test.go": with_test("walks", 'filepath.WalkDir("..", visit)'),
            "splits/s_test.go": with_test("splits", 'strings.Split(s, "..")'),
            "rooted/r_test.go": with_test(
                "rooted", 'os.Open(filepath.Join(aid.Root(), "top.txt"))', "example.test/m/aid"
            ),
            "aid/aid.go": package(
                "aid", body="func Root() string { _, f, _, _ := runtime.Caller(0); filepath.Dir(f) }"
            ),
            "top.txt": "",
            "specs/a.json": "",
            "specs/b.json": "",
            "README.md": "",
        }
    )
    assert go.moved_by({"specs/a.json": "1"}) == {"test:.", "test:named", "test:walks"}
    assert go.moved_by({"top.txt": "1"}) == {"test:.", "test:rooted", "test:walks"}
    assert go.moved_by({"README.md": "1"}) == {"test:.", "test:walks"}
    assert go.moved_by({"named/more.go": package("named")}) == {"test:named", "test:walks"}


def test_inputs_come_from_links_globs_and_the_helpers_that_a_test_calls(go):
    go.write(
        {
            "go.mod": module("example.test/m", "replace ()"),
            "common/linked.go": package("linked", "example.test/m/aid"),
            "linked/l_test.go": with_test("linked"),
            "aid/aid.go": package("aid", body='var Cases, _ = filepath.Glob("../cases/*.json")'),
            "deep/user/u_test.go": with_test("user", "", "example.test/m/aid"),
            "deep/cases/a.json": "",
            "globs/g_test.go": with_test("globs", 'filepath.Glob("*/case.txt")'),
            "globs/one/one.go": package("one"),
        }
    )
    (go.path / "linked/linked.go").symlink_to("../common/linked.go")
    assert "test:linked" in go.moved_by({"aid/more.go": package("aid")})
    assert go.moved_by({"deep/cases/b.json": ""}) == {"test:deep/user"}
    assert "test:globs" in go.moved_by({"globs/one/case.txt": ""})


@pytest.mark.parametrize(
    "listing", ['filepath.WalkDir(".", visit)', 'top := "./"; os.ReadDir(top)', "filepath.WalkDir(aid.Root(), visit)"]
)
def test_a_test_that_lists_its_folder_sees_the_packages_below_it(go, listing):
    go.write(
        {
            "go.mod": module("example.test/m"),
            "aid/aid.go": package("aid", body="func Root() string { d, _ := os.Getwd(); return filepath.Dir(d) }"),
            "all/a_test.go": with_test("all", listing, *["example.test/m/aid"] * ("aid" in listing)),
            "all/one/one.go": package("one"),
        }
    )
    assert "test:all" in go.moved_by({"all/one/more.go": package("one")})


def test_an_import_path_pattern_takes_in_the_modules_below_it(workspace):
    workspace.write(
        {
            "go.work": "go 1.26\nuse ./a\nuse ./a/inner\nuse ./shared\n",
            "a/inner/go.mod": module("example.test/a/inner"),
        }
    ).define("""
        load("@keyrun//go:v1", "go_test")
        go_test(name = "all", packages = ["example.test/a/..."], workdir = "a")
    """)
    assert workspace.moved_by({"a/inner/i_test.go": with_test("inner")}) == {"all"}


@pytest.mark.usefixtures("compiled_go_library")
def test_each_package_gets_the_verdict_that_go_test_gives_it(go):
    fails = 't.Fatal("it ran")'
    misprint = 'import "fmt"\nfunc main() { fmt.Printf("%d", "text") }'
    go.write(
        {
            "go.mod": module("example.test/m", "ignore ./skipped", "ignore generated"),
            "skipped/s.go": "not go",
            "lib/generated/g.go": "not go",
            "lib/lib.go": package("lib", body=misprint),
            "lib/vendor/v_test.go": with_test("vendor", fails),
            "cmd/main.go": package("main", body=misprint),
            "plugin/p.go": package("main", body="func Run() {}"),
            "native/n_test.go": "//go:build cgo\n\n" + with_test("native", fails),
            "tagged/t_test.go": "//go:build slow\n\n" + with_test("tagged", fails),
            "flagged/f_test.go": with_test("flagged", "if !*on { t.Fatal() }", "flag")
            + 'var on = flag.Bool("on", false, "")',
            "table/t.go": 'package table\n// #include "table.def"\nimport "C"\nvar A = int(C.ANSWER)\n',
            "table/t_test.go": with_test("table", "if A != 42 { t.Fatal(A) }"),
            "table/table.def": "#define ANSWER 42\n",
        }
    ).define("""
        load("@keyrun//go:v1", "go_test")
        discover()
        go_test(name = "slow", packages = ["./tagged"], flags = ["-tags", "slow"])
        go_test(name = "on", packages = ["./flagged"], flags = ["-args", "-on"])
    """)
    passing = ("warm:.", "build:plugin", "test:tagged", "test:table", "on")
    failing = ("build:lib", "build:cmd", "test:lib/vendor", "test:native", "test:flagged", "slow")
    assert go.run(status=1).each("status") == dict.fromkeys(passing, "PASSED") | dict.fromkeys(failing, "FAILED")
    assert all("wrong type" in go.log(name) for name in ("build:lib", "build:cmd"))
    assert all("it ran" in go.log(name) for name in ("test:lib/vendor", "test:native", "slow"))

    go.write({"table/table.def": "#define ANSWER 43\n"}).run("test:table", status=1)
    assert "t_test.go:4: 43" in go.log("test:table")


def test_a_compiler_comes_with_cgo_in_a_constraint_or_a_replaced_module_and_with_the_race_detector(go):
    go.write({"a/go.mod": module("a", "replace b => ../b"), "a/a_test.go": with_test("a"), "b/go.mod": module("b")})
    go.define("""
        load("@keyrun//go:v1", "go_test")
        go_test(name = "found", workdir = "a")
        BOTH = [toolchain("go@1.26"), toolchain("gcc")]
        go_test(name = "with", workdir = "a", toolchains = BOTH)
        go_test(name = "race", workdir = "a", flags = ["-race"])
        go_test(name = "race-with", workdir = "a", flags = ["-race"], toolchains = BOTH)
    """)
    found = go.fingerprints()
    assert found["found"] != found["with"]
    assert found["race"] == found["race-with"]
    for source in (package("b", "C"), "//go:build unix && cgo\n\npackage b\n"):
        found = go.write({"b/b.go": source}).fingerprints()
        assert found["found"] == found["with"]


def test_code_that_names_the_vendor_folder_gets_the_real_manifest(go):
    go.write(
        {
            "go.mod": module("example.test/m", "require example.test/lib v1.0.0"),
            "vendor/modules.txt": "# example.test/lib v1.0.0\n## explicit\n",
            "m_test.go": with_test("m", '_ = "vendor"'),
        }
    )
    assert "test:." in go.moved_by({"go.mod": module("example.test/m", "require example.test/lib v1.1.0")})


def test_manifests_as_people_save_them_plan_the_same_and_a_broken_one_gives_its_line(workspace):
    clean = workspace.keyrun("init", "--dry-run").text
    for path in ("go.work", "a/go.mod", "a/internal/x/x.go", ".go-version"):
        comment = b"" if path == ".go-version" else b"// saved on Windows\r\n"
        saved = (workspace.path / path).read_bytes().replace(b"\n", b"\r\n")
        workspace.write({path: b"\xef\xbb\xbf" + comment + saved})
    assert workspace.keyrun("init", "--dry-run").text == clean
    assert "test:a" in workspace.moved_by({"shared/more.go": package("shared")})

    error = workspace.write({"a/go.mod": module("example.test/a", "<<<<<<< HEAD")}).error("plan")
    assert (error["code"], error["path"], error["line"]) == ("bad_manifest", "a/go.mod", 3)
    assert error["source_line"] == "<<<<<<< HEAD"


@pytest.mark.parametrize(
    ("lines", "wanted"),
    [
        ("go 1.16", "go@>=1.21"),
        ("go 1.24", "go@1.24||>=1.24"),
        ("go 1.24.2", "go@>=1.24.2,<1.25||>=1.24.2"),
        ("go 1.24\ntoolchain go1.25.3", "go@1.25.3||1.25"),
    ],
)
def test_the_version_comes_from_go_mod(repo, lines, wanted):
    repo.write({"go.mod": f"module m\n{lines}\n", "m_test.go": with_test("m")})
    assert f'[toolchain("{wanted}")]' in repo.keyrun("init", "--dry-run").text


@pytest.mark.usefixtures("compiled_go_library")
def test_a_module_is_downloaded_built_and_tested_and_an_edit_compiles_only_itself(go):
    with registries(go) as served:
        first, second = (served.go.publish("example.test/lib", version) for version in ("v1.0.0", "v1.1.0"))
        go.write(
            {
                "go.mod": module("example.test/m", "require example.test/lib v1.0.0"),
                "go.sum": first.go_sum,
                "uses/u_test.go": with_test(
                    "uses", 'if lib.Version != "v1.0.0" { t.Fatal(lib.Version) }', "example.test/lib"
                ),
                "uses/ring.go": package("uses", "container/ring"),  # which the fixture has not compiled
                "plain/p_test.go": with_test(
                    "plain", 'if _, e := os.Stat("testdata/x"); e != nil { t.Fatal(e) }', "os"
                ),
                "plain/testdata/x": "",
                "c/c.go": 'package c\n// #include "../include/answer.h"\nimport "C"\nvar A = int(C.ANSWER)\n',
                "c/c_test.go": with_test("c", "if A != 42 { t.Fatal(A) }"),
                "include/answer.h": "#define ANSWER 42\n",
                "win/w_windows_test.go": with_test("win", 't.Fatal("not here")'),
                "cmd/tool/main.go": package("main", body="func main() {}"),
            }
        )
        run = go.run()
        assert run.ran == {"download:.", "warm:.", "test:uses", "test:plain", "test:c", "test:win", "build:cmd/tool"}
        assert "exclude all Go files" in go.log("test:win")
        assert go.json("outputs", "build:cmd/tool", "--to", go.path.parent / "built")["outputs"] == ["bin/tool"]
        assert go.run("--rerun", "download:.").task("download:.")["outputs"] == run.task("download:.")["outputs"]

        go.define("""
            load("@keyrun//go:v1", "go_test", "go_vet")
            discover()
            go_test(name = "listed", packages = ["./uses/..."], flags = ["-x"])
            go_vet(name = "vet", packages = ["./plain"])
        """)
        go.write({"uses/new.go": package("uses"), "plain/bad.go": "package plain\nfunc f(x int) { x = x }\n"})
        statuses = go.run("listed", "vet", "test:plain", status=1).each("status")
        assert statuses.items() >= {"listed": "PASSED", "vet": "FAILED", "test:plain": "PASSED"}.items()
        compiled = [line for line in go.log("listed").splitlines() if "/compile " in line]
        assert compiled
        assert all(" -p example.test/m/uses" in line or " -p main" in line for line in compiled), compiled
        assert "self-assignment" in go.log("vet")

        assert go.write({"include/answer.h": "#define ANSWER 43\n"}).run("test:c", status=1).ran == {"test:c"}
        assert "c_test.go:4: 43" in go.log("test:c")

        go.write({"go.mod": module("example.test/m", "require example.test/lib v1.1.0"), "go.sum": second.go_sum})
        bumped = go.run("test:uses", "test:plain", status=1)
        assert bumped.each("source") == {"download:.": "ran", "warm:.": "ran", "test:uses": "ran", "test:plain": "hit"}
        assert "v1.1.0" in go.log("test:uses")
