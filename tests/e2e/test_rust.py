import platform
import re

import pytest

from tests.support.registries import registries

TEST = "#[test] fn it() {}\n"
NOTES = 'notes.path = "../notes"'


def crate(name, *lines, version="version.workspace = true"):
    return "\n".join(["[package]", f'name = "{name}"', version, 'edition = "2021"', *lines, ""])


def root(version="1.0.0"):
    return f"""[workspace]
members = ["crates/*"]
exclude = ["crates/apart"]
resolver = "2"
[workspace.package]
version = "{version}"
[workspace.dependencies]
base = {{ path = "crates/base", version = "1" }}
"""


@pytest.fixture
def workspace(locked):
    return locked.write(
        {
            "rust-toolchain.toml": '[toolchain]\nchannel = "1.96"\n',
            "Cargo.toml": root(),
            "crates/base/Cargo.toml": crate("base"),
            "crates/base/src/lib.rs": f"pub fn answer() -> u32 {{ 42 }}\n{TEST}",
            "crates/base/tests/outside.rs": TEST,
            "crates/app/Cargo.toml": crate("app", "[dependencies]", "base.workspace = true"),
            "crates/app/src/lib.rs": "#[test] fn it() { assert_eq!(base::answer(), 42) }\n",
            "crates/notes/Cargo.toml": crate("notes", version='version = "0.1.0"'),
            "crates/notes/src/lib.rs": 'macro_rules! m { () => { include_str!("../NOTES.md") } }\n'
            '#[test] fn it() { assert_eq!(m!(), "a"); assert_eq!(include_str!("../../../shared.txt"), "s") }\n',
            "crates/notes/NOTES.md": "a",
            "shared.txt": "s",
            "README.md": "",
        }
    )


def crates_tested(names):
    return {name.removeprefix("test:crates/") for name in names if name.startswith("test:")}


def compiled(repo, task):
    return set(re.findall(r"Compiling (\S+)", repo.log(task)))


def test_a_crate_is_keyed_on_its_files_its_dependencies_and_the_root_manifest(workspace):
    """Traps 26 and 27."""
    assert crates_tested(workspace.fingerprints()) == {"app", "base", "notes"}
    assert crates_tested(workspace.moved_by({"crates/base/src/more.rs": ""})) == {"app", "base"}
    assert crates_tested(workspace.moved_by({"crates/base/tests/more.rs": ""})) == {"base"}
    assert crates_tested(workspace.moved_by({"crates/notes/NOTES.md": "b"})) == {"notes"}
    assert crates_tested(workspace.moved_by({"shared.txt": "t"})) == {"notes"}
    assert workspace.moved_by({"README.md": "new"}) == set()
    released = workspace.moved_by({"crates/notes/Cargo.toml": crate("notes", version='version = "0.2.0"')})
    assert released == {"test:crates/notes"}
    released = workspace.moved_by({"Cargo.toml": root("1.0.1")})
    assert crates_tested(released) == {"app", "base", "notes"}
    assert "deps:." not in released


def test_manifests_as_people_save_them_plan_the_same_and_a_broken_one_gives_its_line(workspace):
    clean, before = workspace.keyrun("init", "--dry-run").text, workspace.fingerprints()
    for path in ("Cargo.toml", "crates/app/Cargo.toml", "rust-toolchain.toml"):
        saved = (workspace.path / path).read_bytes().replace(b"\n", b"\r\n")
        workspace.write({path: b"\xef\xbb\xbf# saved on Windows\r\n" + saved})
    assert workspace.keyrun("init", "--dry-run").text == clean
    assert workspace.fingerprints()["deps:."] == before["deps:."]

    error = workspace.write({"crates/app/Cargo.toml": crate("app", "[dependencies")}).error("plan")
    assert (error["code"], error["path"], error["line"]) == ("bad_manifest", "crates/app/Cargo.toml", 5)
    error = workspace.write({"crates/app/Cargo.toml": crate("app", "[dependencies]", "x.workspace = true")}).error(
        "plan"
    )
    assert (error["code"], error["path"], error["line"]) == ("bad_manifest", "crates/app/Cargo.toml", 6)


def test_other_peoples_crates_are_compiled_once_with_the_workspaces_features(workspace):
    with registries(workspace) as served:
        source = {"src/lib.rs": 'pub const FANCY: bool = cfg!(feature = "fancy");\n'}
        served.crates.publish("tiny", "1.0.0", source, features={"fancy": []})
        fancy = 'tiny = { version = "1", features = ["fancy"] }'
        workspace.write(
            {
                "crates/base/Cargo.toml": crate("base", "[dependencies]", 'tiny = "1"'),
                "crates/base/tests/outside.rs": "#[test] fn unified() { assert!(tiny::FANCY) }\n",
                "crates/notes/Cargo.toml": crate("notes", "[dev-dependencies]", fancy, version='version = "0.1.0"'),
                "crates/derive/Cargo.toml": crate("derive", "[lib]", "proc-macro = true"),
                "crates/derive/src/lib.rs": "use proc_macro::TokenStream as T; #[proc_macro] pub fn id(t: T) -> T {t}",
                "crates/app/Cargo.toml": crate(
                    "app", "[dependencies]", "base.workspace = true", 'derive.path = "../derive"'
                ),
                "crates/app/src/main.rs": 'fn main() { println!("{}", derive::id!(base::answer())) }',
            }
        )
        workspace.define("""
            task(name = "lock", run = "cargo generate-lockfile", level = "declared", inputs = ["."],
                 outputs = ["Cargo.lock"], toolchains = [toolchain("rust@1.96")])
        """).run()
        workspace.keyrun("outputs", "lock", "--to", ".")
        (workspace.path / ".keyrun/ci.star").unlink()
        served.crates.publish("tiny", "1.1.0", {"src/lib.rs": "compile_error!();"}, features={"fancy": []})
        run = workspace.run()
        assert "tiny" in compiled(workspace, "deps:.")
        for name in ("app", "base", "notes"):
            assert compiled(workspace, f"test:crates/{name}") == {name}
        assert workspace.log("test:crates/app").count("test it ... ok") == 1
        helpers = ("download:.", "deps:.", "library:crates/base")
        again = workspace.run("--rerun", *helpers)
        assert again.each("outputs") == {name: run.task(name)["outputs"] for name in helpers}

        workspace.write({"crates/base/src/lib.rs": "pub fn answer() -> u32 { 43 }\n"})
        edited = workspace.run(status=1)
        assert edited.ran == {"library:crates/base", "test:crates/base", "test:crates/app"}
        assert "left: 43" in workspace.log("test:crates/app")

        workspace.define("""
            load("@keyrun//rust:v1", "cargo_binary", "cargo_task")
            app = cargo_binary(name = "app", crate = "crates/app")
            task(name = "use", run = "bin/app", deps = [app])
            cargo_task(name = "tree", run = "cargo tree --package base")
        """)
        workspace.run()
        assert workspace.log("use") == "43\n"
        assert "tiny" not in compiled(workspace, "app")
        assert "tiny v1.0.0" in workspace.log("tree")


def test_a_test_that_looks_at_the_workspace_gets_the_real_one(workspace):
    looks = """#[test] fn it() {
        let crates = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
        let text = std::fs::read_to_string(crates.join(["no", "tes"].concat()).join("Cargo.toml")).unwrap();
        assert!(text.contains("0.1.0"));
    }"""
    workspace.write({"crates/app/tests/looks.rs": looks}).run("test:crates/app")
    assert "test:crates/app" in workspace.moved_by({"crates/notes/src/more.rs": ""})


def test_a_library_is_compiled_again_where_its_sources_differ(workspace):
    workspace.write(
        {
            "crates/base/build.rs": 'fn main() { std::fs::write("src/made.rs", "").unwrap() }',
            "crates/base/src/lib.rs": "mod made; pub fn answer() -> u32 { 42 }",
        }
    ).run("test:crates/app")

    (workspace.path / "crates/base/build.rs").unlink()
    workspace.write({"crates/base/src/made.rs": ""}).define("""
        load("@keyrun//rust:v1", "cargo_test")
        discover()
        LIB = "crates/base/src/lib.rs"
        task(name = "generate", run = "sed -i s/42/43/ " + LIB, inputs = [LIB], outputs = [LIB])
        cargo_test(name = "written", crate = "crates/app", deps = ["generate"])
        override("test:crates/app", extra_deps = ["generate"])
    """)
    workspace.run("written", "test:crates/app", status=1)
    assert all("left: 43" in workspace.log(name) for name in ("written", "test:crates/app"))


def test_a_crate_of_the_real_workspace_runs_its_own_tests_with_the_workspaces_features(workspace):
    workspace.write(
        {
            "crates/base/Cargo.toml": crate("base", "[features]", "fancy = []", "[dev-dependencies]", NOTES),
            "crates/base/src/lib.rs": "pub fn answer() -> u32 { 42 }\n#[test] fn aided() { notes::aid() }\n"
            '#[cfg(feature = "fancy")] #[test] fn fancy() {}',
            "crates/notes/src/lib.rs": "pub fn aid() {}",
            "crates/app/Cargo.toml": crate(
                "app", "[dependencies]", 'base = { path = "../base", features = ["fancy"] }'
            ),
        }
    ).define("""
        load("@keyrun//rust:v1", "cargo_test")
        [cargo_test(name = name, crate = "crates/" + name, flags = ["--all-targets"]) for name in ("app", "base")]
    """)
    workspace.run()
    assert "test fancy ... ok" in workspace.log("base")
    assert "aided" not in workspace.log("app")


def test_stand_ins_pass_strict_lints_and_a_readme_is_found_by_its_variable(workspace):
    workspace.write(
        {
            ".cargo/config.toml": '[build]\nrustflags = ["-Dmissing_docs", "-Dwarnings"]\n',
            "crates/base/Cargo.toml": crate("base", 'readme = "../../README.md"'),
            "crates/base/src/lib.rs": '#![doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]\n'
            "/// It.\npub fn answer() -> u32 { 42 }",
            "crates/app/src/lib.rs": "//! It.\n#[test] fn it() { assert_eq!(base::answer(), 42) }",
            "README.md": "It.",
        }
    ).run("test:crates/app")


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ('#![doc = include_str!("../NOTES.md")]', "test"),
        ("#[test_case(1)] fn it(n: u8) {}", "test"),
        ("#[cfg(test)] mod cases { cases!(); }", "test"),
        ("/**\n```\nassert!(true);\n```\n*/\npub fn f() {}", "test"),
        ("pub fn f() {}", "build"),
    ],
)
def test_any_sign_of_tests_makes_a_test_task(workspace, source, kind):
    assert workspace.write({"crates/notes/src/lib.rs": source}).plan().task("test:crates/notes")["kind"] == kind


def test_nothing_that_a_pattern_of_members_matches_is_dropped_in_silence(workspace):
    workspace.write({"crates/README.md": "", "crates/apart/notes.txt": "", "elsewhere/Cargo.toml": crate("linked")})
    assert workspace.plan()["notes"] == []
    (workspace.path / "crates/linked").symlink_to("../elsewhere")
    (note,) = workspace.plan()["notes"]
    assert '"crates/linked"' in note

    error = workspace.write({"crates/left/src/lib.rs": TEST}).error("plan")
    assert (error["code"], error["path"]) == ("bad_manifest", "Cargo.toml")
    assert '"crates/left" has no Cargo.toml' in error["message"]


def test_cargos_settings_name_inputs_and_the_target_of_a_binary(workspace):
    target = f"{platform.machine()}-unknown-linux-gnu"
    workspace.write(
        {
            ".cargo/config.toml": f'build.target = "{target}"\ntarget.{target}.runner = "bash tools/run.sh"\n'
            'env.CASES = { value = "cases", relative = true }\n',
            "crates/app/src/main.rs": 'fn main() { print!("{}", env!("CASES")) }',
            "cases/a": "",
            "tools/run.sh": "",
        }
    )
    assert workspace.moved_by({"cases/b": ""}) == {"test:crates/app"}
    assert crates_tested(workspace.moved_by({"tools/run.sh": '"$@"'})) == {"app", "base", "notes"}
    workspace.define("""
        load("@keyrun//rust:v1", "cargo_binary")
        task(name = "use", run = "bin/app", deps = [cargo_binary(name = "app", crate = "crates/app")])
    """).run()
    assert workspace.log("use") == "/workspace/cases"


def test_a_library_may_share_its_folder_with_another_ecosystems_build(workspace):
    workspace.write({".go-version": "1.26", "crates/base/go.mod": "module m\n", "crates/base/m.go": "package m\n"})
    assert {"build:crates/base", "library:crates/base"} <= workspace.fingerprints().keys()


def test_a_lone_crate_and_a_root_crate_with_members(locked):
    own = 'version = "1.0.0"'
    locked.write({"rust-toolchain": "1.96\n", "Cargo.toml": crate("top", version=own), "src/lib.rs": TEST})
    assert locked.run().ran == {"test:."}
    locked.write(
        {
            "Cargo.toml": crate("top", "[workspace]", "[dev-dependencies]", 'aid.path = "aid"', version=own),
            "src/lib.rs": "pub const N: u8 = 1; #[test] fn it() { assert_eq!(aid::N, 1) }",
            "aid/Cargo.toml": crate("aid", "[dependencies]", 'top = { path = "..", version = "1" }', version=own),
            "aid/src/lib.rs": f"pub const N: u8 = top::N;\n{TEST}",
            "fuzz/Cargo.toml": crate("fuzz", "[workspace]", version=own),
        }
    )
    assert locked.run().ran == {"deps:.", "library:.", "test:.", "test:aid"}
    assert compiled(locked, "test:aid") == {"aid"}
