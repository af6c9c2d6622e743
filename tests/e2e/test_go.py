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
        assert bumped.each("source") == {"download:.": "ran", "test:uses": "ran", "test:plain": "hit"}
        assert "v1.1.0" in go.log("test:uses")
