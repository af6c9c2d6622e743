import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import js
from tests.support.registries import registries

PASSES = "require('node:assert').ok(true);\n"
PINNED = {"pnpm": f"pnpm@{js.PNPM}", "yarn": f"yarn@{js.YARN}", "berry": f"yarn@{js.BERRY}"}


def manifest(name, **fields):
    return json.dumps({"name": name, "version": "1.0.0", **fields}, indent=2) + "\n"


def edit(repo, path, old, new):
    text = (repo.path / path).read_text()
    assert old in text
    repo.write({path: text.replace(old, new)})


def fingerprints(repo):
    return repo.plan().each("fingerprint")


def changed_tests(before, after):
    return {name for name in after if name.startswith("test:") and after[name] != before.get(name)}


def assert_writes_the_same_again(repo, first, task):
    again = repo.run("--rerun", task)
    assert task in again.ran
    assert again.task(task)["outputs"] == first.task(task)["outputs"]


@pytest.fixture
def npm(locked):
    locked.write({".gitignore": "node_modules\ndist\n.yarn\n"})
    with registries(locked) as served:
        js.republish(served.npm)
        for version in ("1.0.0", "2.0.0"):
            for name in ("only-a", "only-b", "deep"):
                served.npm.publish(name, version)
            linter = {"cli.js": "#!/usr/bin/env node\nconsole.log('linted');\n"}
            served.npm.publish("eslint", version, linter, bin={"eslint": "cli.js"})
        served.npm.publish("wrapper", "1.0.0", {"index.js": "module.exports = require('deep');"}, {"deep": "^1"})
        yield served.npm


@pytest.fixture
def lock(locked, npm, programs):
    """Writes the lockfile with the real package manager, as a developer would."""

    def write(manager):
        program = [programs["node"], js.FOLDER / "node_modules" / js.PROGRAMS.get(manager, "")]
        command = {
            "npm": ["npm", "install", "--package-lock-only", "--omit-lockfile-registry-resolved", "--no-audit"],
            "pnpm": [*program, "install", "--lockfile-only", "--no-frozen-lockfile"],
            "yarn": [*program, "install", "--registry", npm.url],
            "berry": [*program, "install", "--mode=update-lockfile"],
            "bun": [programs["bun"], "install", "--lockfile-only"],
        }[manager]
        env = locked.env | {
            "PATH": f"{Path(programs['node']).parent}:{os.environ['PATH']}",
            "XDG_CACHE_HOME": locked.env["HOME"],
            "YARN_NPM_REGISTRY_SERVER": npm.url,
            "YARN_UNSAFE_HTTP_WHITELIST": "127.0.0.1",
            "YARN_ENABLE_TELEMETRY": "0",
            "npm_config_ignore_scripts": "true",
            "npm_config_update_notifier": "false",
        }
        done = subprocess.run(command, cwd=locked.path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        shutil.rmtree(locked.path / "node_modules", ignore_errors=True)

    return write


def workspace(manager, **root):
    fields = {"packageManager": PINNED[manager]} if manager in PINNED else {}
    if manager == "pnpm":
        return {"package.json": manifest("root", **fields, **root), "pnpm-workspace.yaml": "packages:\n  - p/*\n"}
    return {"package.json": manifest("root", private=True, workspaces=["p/*"], **fields, **root)}


@pytest.mark.parametrize("manager", ["npm", "pnpm"])
def test_each_package_is_keyed_on_what_it_can_reach(locked, lock, manager):
    repo, sibling = locked, "workspace:*" if manager == "pnpm" else "^1.0.0"
    scripts = {"lint": "eslint .", "prepare": "husky", "preinstall": "npx only-allow pnpm", "release": "exit 1"}
    test = {"test": "node test/it.js"}
    repo.write(workspace(manager, scripts=scripts, devDependencies={"eslint": "1.0.0"})).write(
        {
            "p/lib/package.json": manifest(
                "lib",
                main="dist/index.js",
                scripts={"build": "mkdir dist && cp src/index.js dist", "dev": "sleep 999", **test},
                dependencies={"wrapper": "1.0.0"},
            ),
            "p/lib/src/index.js": "module.exports = require('wrapper');\n",
            "p/lib/test/it.js": "require('node:assert').equal(require('..'), '1.0.0');\n",
            "p/a/package.json": manifest("a", scripts=test, dependencies={"lib": sibling, "only-a": "1.0.0"}),
            "p/a/test/it.js": """
                const assert = require('node:assert');
                assert.equal(require('lib') + require('only-a'), '1.0.01.0.0');
                assert.throws(() => require(['only', 'b'].join('-')), /Cannot find module/);
            """,
            "p/b/package.json": manifest("b", scripts=test, dependencies={"only-b": "1.0.0"}),
            "p/b/test/it.js": "console.log('b has', require('only-b'));\n",
            "p/empty/package.json": manifest("empty", scripts={"test": 'echo "Error: no test specified" && exit 1'}),
        }
    )
    lock(manager)
    first = repo.run()
    scripted = {name for name in first.ran if not name.startswith(("install", "package-manager"))}
    assert scripted == {"lint:.", "build:p/lib", "test:p/lib", "test:p/a", "test:p/b"}
    assert "linted" in repo.log("lint:.")

    assert_writes_the_same_again(repo, first, "install:p/a")

    before = fingerprints(repo)
    edit(repo, "package.json", '"eslint": "1.0.0"', '"eslint": "2.0.0"')
    edit(repo, "p/b/package.json", '"only-b": "1.0.0"', '"only-b": "2.0.0"')
    edit(repo, "p/a/package.json", '"version": "1.0.0"', '"version": "1.1.0"')
    edit(repo, "package.json", '"version": "1.0.0"', '"version": "1.1.0"')
    repo.write({"p/lib/test/it.js": PASSES, "README.md": ""})
    lock(manager)
    assert changed_tests(before, fingerprints(repo)) == {"test:p/b", "test:p/lib"}
    repo.run("test:p/b")
    assert "b has 2.0.0" in repo.log("test:p/b")

    # Only the lockfile changes, and only for a package that no manifest names.
    before = fingerprints(repo)
    lockfile = "pnpm-lock.yaml" if manager == "pnpm" else "package-lock.json"
    text = (repo.path / lockfile).read_text()
    start = text.index("sha512-", text.index("deep@1.0.0:" if manager == "pnpm" else "node_modules/deep"))
    repo.write({lockfile: f"{text[:start]}sha512-AAAA{text[start + 11 :]}"})
    assert changed_tests(before, fingerprints(repo)) == {"test:p/a", "test:p/lib"}

    repo.write({lockfile: text})
    edit(repo, "p/b/package.json", '"only-b": "2.0.0"', '"only-b": "1.0.0"')
    assert repo.run("test:p/b", status=1).task("test:p/b")["status"] == "SKIPPED", "the lockfile is out of date"


@pytest.mark.parametrize(("common", "installs"), [(10, 2), (13, 1)])
def test_packages_share_an_install_rather_than_repeat_much_of_it(locked, npm, lock, common, installs):
    shared = {f"common-{number}": "1.0.0" for number in range(common)}
    for name in shared:
        npm.publish(name, "1.0.0")
    locked.write(workspace("npm"))
    for name in "ab":
        fields = {"scripts": {"test": "node it.js"}, "dependencies": {f"only-{name}": "1.0.0", **shared}}
        locked.write({f"p/{name}/package.json": manifest(name, **fields), f"p/{name}/it.js": PASSES})
    lock("npm")
    assert sum(name.startswith("install:") for name in fingerprints(locked)) == installs


@pytest.mark.slow_clients
def test_one_vitest_configuration_runs_each_package_alone(locked, lock):
    repo = locked

    def spec(name, imports=""):
        return (
            f"import {{ test }} from 'vitest'\n{imports}\ntest('x', () => console.log('ran {name}', globalThis.set))\n"
        )

    repo.write(workspace("pnpm", scripts={"test": "vitest"}, devDependencies={"vitest": js.VITEST})).write(
        {
            "vitest.config.mjs": """
                import { fileURLToPath } from 'node:url'
                export default {
                  resolve: { alias: { '~tools': fileURLToPath(new URL('./p/tools/src', import.meta.url)) } },
                  test: { setupFiles: ['./support/setup.ts'], passWithNoTests: true },
                }
            """,
            "support/setup.ts": "import { word } from './word.js'\nglobalThis.set = word\n",
            "support/word.ts": "export const word = 'prepared'\n",
            "scripts/release.js": "",
            **{f"p/{name}/package.json": manifest(name) for name in ("core", "core-ui", "tools")},
            "p/core/src/index.ts": "export const core = 1\n",
            "p/core/src/index.test.ts": spec("core"),
            "p/core/test/helper.ts": "export const help = 1\n",
            "p/tools/src/index.ts": "export const tool = 1\n",
            "p/core-ui/ui.test.ts": spec("ui", "import '../core/src'\nimport '~tools'\nimport '../core/test/helper'"),
            "test/whole.test.ts": spec("outside", "import '~tools'"),
        }
    )
    lock("pnpm")
    run = repo.run()
    tests = {"test:p/core": "core", "test:p/core-ui": "ui", "test:.": "outside"}
    assert run.ran == {*tests, "package-manager:.", "install:."}, "they share one install"
    for task, name in tests.items():
        assert re.findall(r"ran \w+ \w+", repo.log(task)) == [f"ran {name} prepared"]

    before = fingerprints(repo)
    for path, expected in {
        "p/core/src/index.ts": {"test:p/core", "test:p/core-ui"},
        "p/core/src/index.test.ts": {"test:p/core"},
        "p/core/test/helper.ts": {"test:p/core", "test:p/core-ui"},
        "p/tools/src/index.ts": {"test:p/core-ui", "test:."},
        "support/word.ts": set(tests),
        "scripts/release.js": set(),
    }.items():
        repo.write({path: (repo.path / path).read_text() + "// edited\n"})
        before, earlier = fingerprints(repo), before
        assert changed_tests(earlier, before) == expected, path

    repo.define('discover()\noverride("test:p/core", extra_inputs = ["!p/core/src/index.test.ts"])')
    repo.run("test:p/core", "--no-diagnose", status=1)
    assert "No test files found" in repo.log("test:p/core")


@pytest.mark.parametrize("manager", ["yarn", "berry", "bun"])
def test_yarn_and_bun_install_the_whole_lockfile(locked, lock, npm, manager):
    repo = locked
    repo.write(workspace(manager)).write(
        {
            "p/lib/package.json": manifest("lib", dependencies={"wrapper": "1.0.0"}),
            "p/lib/index.js": "module.exports = require('wrapper');\n",
            "p/app/package.json": manifest("app", scripts={"test": "node it.js"}, dependencies={"lib": "^1.0.0"}),
            "p/app/it.js": "console.log('deep is', require('lib'));\n",
        }
    )
    lock(manager)
    first = repo.run()
    assert "deep is 1.0.0" in repo.log("test:p/app")
    assert_writes_the_same_again(repo, first, "install-all:.")

    if manager == "berry":
        npm.publish("deep", "1.5.0")
        (repo.path / "yarn.lock").write_text("")
        shutil.rmtree(Path(repo.env["HOME"]) / ".yarn")
        lock(manager)
        assert "test:p/app" in repo.run().ran
        assert "deep is 1.5.0" in repo.log("test:p/app")


def test_a_single_package_with_no_lockfile_runs_its_dependencies_scripts(locked, npm):
    setup = "node -e \"fs.writeFileSync('index.js', 'module.exports = 42')\""
    npm.publish("generated", "1.0.0", {"README": ""}, scripts={"postinstall": setup})
    scripts = {"test": "node it.js", "prepare": "husky", "format": "prettier --write ."}
    locked.write(
        {
            "package.json": manifest("one", scripts=scripts, dependencies={"generated": "^1"}),
            "it.js": "console.log(require('generated'), require('./package.json').version);\n",
        }
    )
    assert locked.run().ran == {"install-all:.", "test:."}
    assert "42 1.0.0" in locked.log("test:.")
    edit(locked, "package.json", '"version": "1.0.0"', '"version": "1.0.1"')
    locked.run()
    assert "42 1.0.1" in locked.log("test:."), "a test that reads the manifest gets the real one"


PLANNED = {
    "package.json": manifest("root", scripts={"test": "jest"}, devDependencies={"jest": "*"}),
    "pnpm-workspace.yaml": "packages:\n  - 'apps/**'\n  - '!apps/x/tests/**'\n",
    "tsconfig.json": '{"extends": "./config/base", "references": [{"path": "apps/w"}]}\n',
    "apps/w/tsconfig.json": '{"references": [{"path": "../v"}]}\n',
    "apps/v/v.ts": "",
    "config/base.json": '{"compilerOptions": {"paths": {"#y/*": ["../apps/y/src/*"]}}}\n',
    "jest.config.js": "module.exports = { moduleNameMapper: { '^@z/(.*)$': '<rootDir>/apps/z/$1' } }\n",
    **{f"apps/{name}/package.json": manifest(name) for name in "vwxyz"},
    "apps/x/x.test.ts": "import '#y/y'\nimport '@z/z'\n",
    "apps/x/tests/fake/package.json": manifest("fake", scripts={"test": "exit 1 || node x", "build": "node x"}),
    "apps/w/w.test.ts": "import 'y'\nreadFileSync(join(__dirname, '..', '..', 'data', 'w.json'))\n",
    "apps/y/src/y.ts": "",
    "apps/z/z.ts": "",
    "data/w.json": "{}",
}


def test_edges_come_from_imports_aliases_and_strings(locked):
    before = fingerprints(locked.write(PLANNED))
    assert {name.partition(":")[2] for name in before} == {".", "apps/w", "apps/x"}, "the fixture is no project"
    for path, expected in {
        "apps/y/src/y.ts": "wx",
        "apps/z/z.ts": "x",
        "data/w.json": "w",
        "apps/v/v.ts": "w",
        "config/base.json": "wx",
    }.items():
        locked.write({path: PLANNED[path] + "\n"})
        before, earlier = fingerprints(locked), before
        assert changed_tests(earlier, before) == {f"test:apps/{name}" for name in expected}, path


def test_manifests_as_people_save_them_plan_the_same(locked):
    plain = fingerprints(locked.write(PLANNED))
    saved = {
        "pnpm-workspace.yaml": "# Ours\n" + PLANNED["pnpm-workspace.yaml"].replace("**'\n", "**' # why\n"),
        **{path: text for path, text in PLANNED.items() if path.endswith("package.json") and "fake" not in path},
    }
    locked.write({path: "\ufeff" + text.replace("\n", "\r\n") for path, text in saved.items()})
    assert fingerprints(locked) == plain

    base = '\ufeff// Ours\r\n{"compilerOptions": { /* a, b */ "paths": {"#y/*": ["../apps/y/src/*",],},\r\n}}'
    before = fingerprints(locked.write({"config/base.json": base}))
    assert "test:apps/x" in changed_tests(before, fingerprints(locked.write({"apps/y/src/y.ts": "1"})))


@pytest.mark.parametrize(
    ("path", "text", "line"),
    [
        ("apps/y/package.json", '{\n  "name": "y"\n  "version": "1"\n}', 3),
        ("pnpm-workspace.yaml", "packages:\n  - a\n b: [\n", 3),
        ("config/base.json", '/* one\n two */\n{\n"a" 1}', 4),
    ],
)
def test_a_broken_manifest_gives_its_file_and_line(locked, path, text, line):
    error = locked.write(PLANNED | {path: text}).error("plan")
    assert (error["code"], error["path"], error["line"]) == ("bad_manifest", path, line)


@pytest.mark.parametrize(
    ("files", "fields", "version"),
    [
        ({".nvmrc": "v20.11.1\r\n"}, {"engines": {"node": ">=18"}}, "20.11.1||20"),
        ({".node-version": "lts/*"}, {}, "24"),
        ({".nvmrc": "lts/iron # for now\n"}, {}, "20"),
        ({".tool-versions": "python 3.13\nnodejs 22.1.0\n"}, {}, "22.1.0||22"),
        ({}, {"volta": {"node": "18.20.4"}}, "18.20.4||18"),
        ({}, {"devEngines": {"runtime": {"name": "node", "version": "^22.12"}}}, "22"),
        ({}, {"engines": {"node": "^18.1 || >=19 <22"}}, "20"),
    ],
)
def test_the_version_of_node_comes_from_the_repository(locked, files, fields, version):
    locked.write({"package.json": manifest("one", scripts={"test": "node it.js"}, **fields), **files})
    locked.keyrun("init")
    assert f'toolchain("nodejs@{version}")' in (locked.path / ".keyrun/ci.star").read_text()


def test_tests_that_need_a_browser_are_left_out_loudly(locked):
    scripts = {"test": "npm run test:unit && npm run test:e2e", "test:unit": "node it.js", "test:e2e": "cypress run"}
    locked.write({"package.json": manifest("web", scripts=scripts), "it.js": PASSES})
    done = locked.keyrun("init")
    assert 'js_test(name = "test:.", script = "test:unit"' in (locked.path / ".keyrun/ci.star").read_text()
    assert '"test", "test:e2e" would need a browser' in done.stderr + done.text


def planned(repo):
    plan = repo.plan()
    return {name for name in plan.each("key") if not name.startswith("install")}, "\n".join(map(str, plan["notes"]))


def test_no_test_script_is_dropped_in_silence(locked):
    scripts = {
        "mends": {"pretest": "eslint --fix .", "test": "jest"},
        "watches": {"test": "vitest watch"},
        "covers": {"test:coverage": "jest --coverage"},
        "more": {"test": "jest", "test:suite": "node suite.js", "test:ui": "vitest --ui"},
        "odd": {"spec": "jasmine"},
    }
    locked.write(workspace("npm", scripts={"test": "turbo run test spec"}))
    locked.write({f"p/{name}/package.json": manifest(name, scripts=each) for name, each in scripts.items()})
    locked.write({"demo/package.json": manifest("demo", scripts={"test": "jest"}), "demo/yarn.lock": ""})
    tasks, notes = planned(locked.write({"template/package.json": "{{#if}}"}))
    assert tasks == {"test:p/mends", "test:p/more"}
    assert re.findall(r'no task runs (".*?")\.', notes) == ['"test:coverage"', '"test:suite"', '"spec"']
    assert '"test" waits for changes' in notes
    assert 'workdir = "demo"' in notes

    assert "test:." in planned(locked.write(workspace("npm", scripts={"test": "lerna exec jest"})))[0]


def test_scripts_that_go_to_another_project_leave_the_work_to_it(locked):
    scripts = {
        "test": "cd api && npm test",
        "lint": "npm --prefix api run lint",
        "build": "cd web && yarn && yarn build",
    }
    locked.write(
        {
            "package.json": manifest("root", scripts=scripts),
            "api/package.json": manifest("api", scripts={"test": "jest", "lint": "eslint"}),
            "web/package.json": manifest("web", scripts={"test": "jest", "build": "vite build"}),
            **{f"{name}/package-lock.json": "{}" for name in ("api", "web")},
        }
    )
    assert planned(locked)[0] == {"test:api", "lint:api", "test:web", "build:web"}


@pytest.mark.parametrize(
    ("script", "files", "expected"),
    [
        ("vitest", {"vitest.config.js": "include: ['**/test/**/*.js']", "p/b/test/b.js": ""}, {"p/a", "p/b"}),
        ("vitest", {"vitest.config.js": "include: ['**/test/**/*.js']", "p/b/src/test/b.js": ""}, {"."}),
        ("vitest", {"vitest.config.js": "include: ['**/*.{test,e2e}.js']", "p/b/b.e2e.js": ""}, {"."}),
        (
            "vitest",
            {"vitest.config.js": "projects: ['p/*']", "p/b/vitest.config.js": "includeSource: ['src/*.js']"},
            {"p/a", "p/b"},
        ),
        ("vitest --coverage --coverage.thresholds.lines=90", {}, {"."}),
    ],
)
def test_dividing_one_configuration_loses_no_test(locked, script, files, expected):
    locked.write(workspace("npm", scripts={"test": script}) | files | {"p/a/test/a.test.js": ""})
    locked.write({f"p/{name}/package.json": manifest(name) for name in "ab"})
    assert planned(locked)[0] == {f"test:{folder}" for folder in expected}


@pytest.mark.parametrize(
    ("script", "path", "is_input"),
    [
        ("jest", "README.md", False),
        ("prettier --check . && jest", "README.md", True),
        ("xo && jest", "rollup.config.ts", True),
        ("tsc --noEmit && jest", "rollup.config.ts", True),
    ],
)
def test_a_test_that_also_lints_has_the_files_that_the_linter_would_find(locked, script, path, is_input):
    locked.write({"package.json": manifest("one", scripts={"test": script}), path: ""})
    assert locked.moved_by({path: "// edited\n"}) == ({"test:."} if is_input else set())


def test_patch_package_runs_where_and_as_it_is_called(locked, lock, npm):
    program = """#!/usr/bin/env node
        const fs = require('fs'), folder = process.argv[3] || 'patches';
        for (const name of fs.readdirSync(folder))
          fs.copyFileSync(`${folder}/${name}`, require.resolve(name, { paths: ['.'] }));
    """
    npm.publish("patch-package", "1.0.0", {"cli.js": program}, bin={"patch-package": "cli.js"})
    scripts = {"test": "node it.js", "postinstall": "npx patch-package --patch-dir fixes"}
    locked.write(workspace("npm", scripts={"postinstall": "patch-package"}, devDependencies={"patch-package": "1"}))
    locked.write(
        {
            "patches/only-a": "module.exports = 'first'",
            "p/a/fixes/only-b": "module.exports = 'second'",
            "p/a/package.json": manifest("a", scripts=scripts, dependencies={"only-a": "1", "only-b": "1"}),
            "p/a/it.js": "console.log(require('only-a'), require('only-b'))",
        }
    )
    lock("npm")
    locked.run()
    assert "first second" in locked.log("test:p/a")


@pytest.mark.parametrize("path", ["types/globals.d.ts", "p/b/test/helpers.js"])
def test_declarations_and_exported_helpers_are_inputs(locked, path):
    locked.write(workspace("npm", scripts={"test": "jest"})).write(
        {
            "tsconfig.json": "{}",
            "p/a/package.json": manifest("a"),
            "p/a/a.test.ts": "import 'b/testing'\n",
            "p/b/package.json": manifest("b", exports={"./testing": "./test/helpers.js"}),
            path: "",
        }
    )
    assert "test:p/a" in locked.moved_by({path: "// edited\n"})
