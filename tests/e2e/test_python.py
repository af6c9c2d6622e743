import json
import shutil
import subprocess
import sys
import textwrap

import pytest

from tests.support.prepare import CHECKOUT, WHEELS
from tests.support.registries import registries

LOAD = 'load("@keyrun//python:v1", "python_test")\n'
HATCH = '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'


def manifest(name, *dependencies, rest=HATCH):
    listed = f'dependencies = {json.dumps(dependencies)}\nrequires-python = ">=3.11"'
    return f'[project]\nname = "{name}"\nversion = "1.0"\n{listed}\n{textwrap.dedent(rest)}'


def check(*imports, holds="True"):
    return "".join(f"import {name}\n" for name in imports) + f"def test_it():\n    assert {holds}\n"


def absent(module):
    """Spelled so that discovery does not take it for a test that wants the module."""
    return f"__import__('importlib.util').util.find_spec(str('{module}')) is None"


@pytest.fixture
def pypi(locked):
    with registries(locked) as served:
        for wheel in WHEELS.glob("*-none-any.whl"):
            served.pypi.upload(wheel.name, wheel.read_bytes())
        for name in ("left", "right", "sphinx", "colorama"):
            served.pypi.publish(name, "1.0", requires=["deep"] if name == "left" else [])
        served.pypi.publish("deep", "1.0")
        yield served.pypi


@pytest.fixture
def uv_lock(locked, programs):
    def lock(*args):
        command = [programs["uv"], "lock", "--no-cache", "--python", sys.executable, *args]
        subprocess.run(command, cwd=locked.path, env=locked.env, check=True)

    return lock


@pytest.fixture
def workspace(locked, pypi, uv_lock):
    root = """
        [dependency-groups]
        dev = ["pytest", "sphinx"]
        [tool.uv.workspace]
        members = ["packages/*"]
        [tool.uv.sources]
        lib = { workspace = true }
        [tool.pytest.ini_options]
        testpaths = ["tests", "packages/*/tests"]
        markers = ["ours"]
        addopts = "--strict-markers"
    """
    app_test = """
        import importlib.metadata, subprocess, pytest, lib
        @pytest.mark.ours
        def test_app(from_root, from_tests):
            assert lib.ANSWER == from_root + from_tests
            assert importlib.metadata.version("app") == "1.0"
            assert subprocess.check_output(["greet"]) == b"hello\\n"
    """
    fixture = "import pytest\n@pytest.fixture\ndef {}():\n    return 21\n"
    locked.write(
        {
            "pyproject.toml": manifest("top", rest=root),
            "conftest.py": fixture.format("from_root"),
            "tests/test_top.py": check(holds=absent("sphinx")),
            "tests/sample/pyproject.toml": "not a manifest",
            "docs/conf.py": "import sphinx\n",
            "README.md": "",
            "packages/app/pyproject.toml": manifest("app", "lib", rest=f'scripts.greet = "app:main"\n{HATCH}'),
            "packages/app/src/app/__init__.py": "def main():\n    print('hello')\n",
            "packages/app/tests/conftest.py": fixture.format("from_tests"),
            "packages/app/tests/unit/test_app.py": textwrap.dedent(app_test),
            "packages/lib/pyproject.toml": manifest("lib", "left"),
            "packages/lib/src/lib/__init__.py": "import left, deep\nANSWER = 42\n",
            "packages/lib/tests/test_lib.py": check("lib", holds=absent("right")),
            "packages/other/pyproject.toml": manifest("other", "right"),
            "packages/other/other/__init__.py": "import right\n",
            "packages/other/tests/test_other.py": check("other", "app", holds="open('../../data/a.txt').read()"),
            "data/a.txt": "a",
        }
    )
    uv_lock()
    return locked


APP, LIB, OTHER, TOP = "test:packages/app", "test:packages/lib", "test:packages/other", "test:."


def fingerprints(repo):
    return {name: value for name, value in repo.plan().each("fingerprint").items() if name.startswith("test:")}


def moved_by(repo, change):
    before = fingerprints(repo)
    change()
    return {name for name, value in fingerprints(repo).items() if before.get(name) != value}


def append(repo, path, text="\n# edited\n"):
    return lambda: repo.write({path: (repo.path / path).read_text() + text})


def test_a_workspace_runs_and_an_edit_installs_nothing(workspace, pypi):
    """Trap 31."""
    first = workspace.run()
    assert {name for name in first.each("status") if name.startswith("test:")} == {APP, LIB, OTHER, TOP}
    assert all(" 1 passed" in workspace.log(name) for name in (APP, LIB, OTHER, TOP))
    assert len({"venv:packages/app", "venv:packages/lib"} & first.ran) == 1

    prepared = [name for name in first.each("status") if name in ("venv:packages/lib", "editable:packages/app")]
    assert workspace.run("--rerun", "backend:hatchling", *prepared).ran == {"backend:hatchling", *prepared}
    assert workspace.run().each("key") == first.each("key")

    pypi.down = True
    workspace.write({"packages/lib/src/lib/__init__.py": "ANSWER = 41\n"})
    second = workspace.run(status=1)
    assert second.ran == {"editable:packages/lib", APP, LIB, OTHER}
    assert [name for name, status in second.each("status").items() if status == "FAILED"] == [APP]


def test_inputs_follow_conftests_settings_imports_and_named_files(workspace):
    """Trap 32."""
    expected = {
        "conftest.py": {APP, LIB, OTHER, TOP},
        "packages/app/tests/conftest.py": {APP},
        "packages/app/src/app/__init__.py": {APP, OTHER},
        "packages/lib/tests/test_lib.py": {LIB},
        "docs/conf.py": set(),
        "README.md": set(),
    }
    for path, tasks in expected.items():
        assert moved_by(workspace, append(workspace, path)) == tasks, path
    assert OTHER in moved_by(workspace, append(workspace, "data/a.txt"))
    assert moved_by(workspace, append(workspace, "pyproject.toml", "xfail_strict = true\n")) == {APP, LIB, OTHER, TOP}


def test_a_project_is_keyed_on_the_part_of_the_lockfile_that_it_reaches(workspace, pypi, uv_lock):
    def bump(name, version="2.0"):
        pypi.publish(name, version)
        return moved_by(workspace, lambda: uv_lock("--upgrade-package", name))

    assert bump("sphinx") == set()
    assert bump("right") == {OTHER}
    assert bump("deep") == {APP, LIB, OTHER}

    lock = (workspace.path / "uv.lock").read_text()
    workspace.write({"uv.lock": lock.replace("version = 1\n", "version = 99\n", 1)})
    assert moved_by(workspace, append(workspace, "uv.lock")) == {APP, LIB, OTHER, TOP}


def test_forks_and_conflicts_install_what_uv_would(locked, pypi, uv_lock):
    pypi.publish("right", "2.0")
    forked = ["right==1.0; python_version >= '3.12'", "right==2.0; python_version < '3.12'"]
    locked.write({"test_it.py": check("right", holds="right.VERSION == '1.0'")})
    locked.write({"pyproject.toml": manifest("it", *forked, rest="")})
    uv_lock()
    pypi.publish("right", "3.0")
    locked.run()

    conflict = """
        [dependency-groups]
        test = ["right==1.0", "pytest"]
        docs = ["right==2.0"]
        [tool.uv]
        conflicts = [[{ group = "test" }, { group = "docs" }]]
    """
    locked.write({"pyproject.toml": manifest("it", rest=conflict)})
    uv_lock()
    assert "test:." in locked.run().ran


def poetry_lock(*packages):
    entry = '[[package]]\nname = "{}"\nversion = "{}"\nfiles = [{{file = "{}", hash = "sha256:{}"}}]\n{}\n'
    entries = [entry.format(each.name, each.version, each.filename, each.sha256, rest) for each, rest in packages]
    return "".join(entries) + '[metadata]\nlock-version = "2.1"\n'


def test_poetry_installs_from_its_lockfile_with_a_path_dependency(locked, pypi):
    old = """
        [tool.poetry]
        name = "service"
        version = "1.0"
        description = ""
        authors = []
        [tool.poetry.dependencies]
        python = "^3.11"
        shared = { path = "../shared", develop = true }
        [tool.poetry.group.docs.dependencies]
        sphinx = "^1"
    """
    new = '[tool.poetry]\n[build-system]\nrequires = ["poetry-core"]\nbuild-backend = "poetry.core.masonry.api"\n'
    test = """
        import unittest, importlib.metadata, shared, deep
        class Test(unittest.TestCase):
            def test_it(self):
                self.assertEqual([deep.VERSION, importlib.metadata.version("service")], ["1.5", "1.0"])
    """
    left = pypi.publish("left", "1.5", requires=["deep"]), 'dependencies = {deep = "*", sphinx = {optional = true}}'
    deep = pypi.publish("deep", "1.5"), "markers = 'python_version >= \"3.12\"'"
    newer = pypi.publish("deep", "2.0"), "markers = 'python_version < \"3.12\"'"

    def write_lock(*packages):
        return lambda: locked.write({"service/poetry.lock": poetry_lock(left, newer, *packages)})

    write_lock(deep, (pypi.publish("sphinx", "1.1"), ""))()
    locked.write(
        {
            "service/pyproject.toml": textwrap.dedent(old),
            "service/service/__init__.py": "",
            "service/tests/test_service.py": textwrap.dedent(test),
            "shared/pyproject.toml": manifest("shared", "left (>=1,<2)", rest=new),
            "shared/shared/__init__.py": "import left\n",
        }
    )
    locked.run()
    assert "Ran 1 test" in locked.log("test:service")
    assert moved_by(locked, write_lock(deep, (pypi.publish("sphinx", "1.2"), ""))) == set()
    assert moved_by(locked, append(locked, "shared/shared/__init__.py")) == {"test:service"}
    assert moved_by(locked, write_lock((pypi.publish("deep", "1.6"), deep[1]))) == {"test:service"}


def test_setup_py_with_an_extension_a_version_from_git_and_computed_requirements(locked, pypi):
    setup = """
        from setuptools import Extension, setup
        setup(
            name="fast",
            packages=["fast"],
            use_scm_version={"write_to": "fast/_version.py"},
            setup_requires=["setuptools-scm"],
            install_requires=[name.lower() for name in ["LEFT"]],
            extras_require={"test": ["right"], "docs": ["sphinx"]},
            ext_modules=[Extension("fast._native", ["fast/native.c"])],
        )
    """
    native = """
        #include <Python.h>
        static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", "compiled"};
        PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&module); }
    """
    holds = f"fast._native.__doc__ == 'compiled' and fast._version.version == '9999.0.0' and {absent('sphinx')}"
    test = check("left", "right", "fast._native", "fast._version", holds=holds)
    locked.write({"setup.py": textwrap.dedent(setup), "fast/__init__.py": "", "fast/native.c": native})
    first = locked.write({"tests/test_fast.py": test}).run()
    assert locked.run("--rerun", "editable:.").ran == {"editable:."}
    assert locked.run().each("key") == first.each("key")

    pypi.down = True
    assert locked.write({"fast/__init__.py": "X = 1\n"}).run().ran == {"editable:.", "test:."}


def test_requirements_files_and_rules_written_by_hand(locked, pypi):
    pypi.publish(
        "checker", "1.0", {"checker.py": "def main(): print(open('app.py').read())"}, scripts={"lint": "checker:main"}
    )
    pypi.publish("deep", "2.0")
    locked.write(
        {
            "web/requirements.txt": "-c ../constraints.txt\nleft  # the main one\n",
            "web/requirements-dev.txt": "-r requirements.txt\nsphinx\nright\n",
            "constraints.txt": "deep<2\n",
            "web/app.py": "import deep, right",
            "web/tests/test_app.py": check("app", holds=f"app.deep.VERSION == '1.0' and {absent('sphinx')}"),
        }
    )
    locked.define("""
        load("@keyrun//python:v1", "python_environment", "python_run")
        discover()
        tools = python_environment(name = "tools", workdir = "web", requirements = [], packages = ["checker"])
        python_run(name = "lint", run = ["lint"], environment = tools, kind = "lint")
    """)
    locked.run()
    assert locked.log("lint") == "import deep, right\n"
    assert moved_by(locked, append(locked, "constraints.txt")) == set()
    assert moved_by(locked, append(locked, "constraints.txt", "left<5\n")) == {"test:web"}

    locked.define('load("@keyrun//python:v1", "python_environment")\npython_environment(name = "e", groups = ["x"])')
    assert 'no group "x"' in locked.error("plan")["message"]


def test_separate_projects_are_joined_only_by_imports_that_can_mean_nothing_else(locked):
    locked.write(
        {
            "a/requirements.txt": "celery\n",
            "a/tests/utils.py": "",
            "a/tests/test_a.py": check("celery", "utils", "acme.core"),
            "b/requirements.txt": "",
            "b/celery.py": "",
            "b/utils.py": "",
            **{f"{name}/pyproject.toml": manifest(f"acme-{name}") for name in ("core", "extra")},
            **{f"{name}/src/acme/{name}/__init__.py": "" for name in ("core", "extra")},
        }
    )
    for path in ("b/celery.py", "b/utils.py", "extra/src/acme/extra/__init__.py"):
        assert moved_by(locked, append(locked, path)) == set()
    assert moved_by(locked, append(locked, "core/src/acme/core/__init__.py")) == {"test:a"}


def test_a_folder_with_only_tests(locked):
    case = "import unittest, tool\nclass T(unittest.TestCase):\n    def test_it(self): self.assertEqual(tool.X, 1)\n"
    locked.write({"scripts/tool.py": "X = 1\n", "scripts/tests/test_tool.py": case})
    assert "test:scripts" in locked.run().ran
    assert "Ran 1 test" in locked.log("test:scripts")
    assert moved_by(locked, append(locked, "scripts/tool.py")) == {"test:scripts"}

    locked.write({"scripts/tests/test_more.py": check("numpy")})
    assert "the tests import numpy" in locked.error("plan")["message"]


def test_manifests_as_people_save_them_give_the_same_install(locked):
    files = {
        "a/pyproject.toml": manifest("a", "left", rest='[dependency-groups]\ntest = ["right"]\n'),
        "b/setup.cfg": "[options]\ninstall_requires =\n    left\n    right>=1\n[tool:pytest]\ntestpaths = tests\n",
        "c/requirements.txt": f"left==1.0 \\\n    --hash=sha256:{'0' * 64}\nright\n",
        "c/.python-version": "3.13\n",
    }
    locked.write(files | {f"{name}/tests/test_it.py": check() for name in "abc"})

    def installs():
        return {name: key for name, key in locked.plan().each("key").items() if name.startswith("venv:")}

    clean = installs()
    assert len(set(clean.values())) == 3
    locked.write({path: "\ufeff# a comment\r\n" + text.replace("\n", "\r\n") for path, text in files.items()})
    assert installs() == clean


@pytest.mark.parametrize(
    ("path", "text", "line"),
    [
        ("pyproject.toml", '[project]\nname = "a"\nversion = = 1\n', 3),
        ("pyproject.toml", '[project]\nname = "a"\ndependencies = [\n"left >>> 1",\n]\n', 4),
        ("requirements.txt", "left\n\nright 1.0\n", 3),
        ("requirements.txt", "left\n-r missing.txt\n", 2),
        ("setup.cfg", "name = a\n", 1),
        ("uv.lock", "version = 1\n[[package]\n", 2),
    ],
)
def test_a_broken_manifest_gives_its_file_and_line(locked, path, text, line):
    locked.write({"api/requirements.txt": "", f"api/{path}": text, "api/test_it.py": check(), "test_top.py": check()})
    error = locked.error("plan")
    assert (error["code"], error["path"], error["line"]) == ("bad_manifest", f"api/{path}", line)
    assert "test:." in locked.define('discover(exclude = ["api"])').plan().each("key")


def test_a_project_with_no_tests_says_so(locked):
    locked.write({"pyproject.toml": manifest("a"), "a/__init__.py": "", "examples/b/test_b.py": ""})
    assert "pyproject.toml: no Python tests were found" in locked.error("run")["message"]


def test_keyrun_plans_its_own_checks(locked):
    for name in ("benchmarks", "src", "tests"):
        shutil.copytree(CHECKOUT / name, locked.path / name, ignore=shutil.ignore_patterns("__pycache__"))
    locked.write({name: (CHECKOUT / name).read_bytes() for name in ("pyproject.toml", "README.md", ".gitignore")})
    before = locked.define((CHECKOUT / ".keyrun/ci.star").read_text()).plan("pr").each("fingerprint")
    after = append(locked, "tests/unit/test_text.py")().plan("pr").each("fingerprint")
    assert {"types", "imports"} < before.keys()
    assert {name for name in before if before[name] != after[name]} == {"lint", "format", "unit"}


def notes(repo):
    return "\n".join(map(str, repo.plan()["notes"]))


@pytest.mark.parametrize("site", ["", "src/"])
def test_django_starts_beside_manage_py_and_is_told_what_it_would_miss(locked, pypi, site):
    case = "from django.test import TestCase\nclass T(TestCase):\n    def test_it(self): pass\n"
    locked.write(
        {
            "requirements.txt": "left\n",
            "scripts/test_connection.py": check(),
            f"{site}manage.py": "import os, sys  # as django\nprint(os.getcwd(), *sys.argv[1:])\n",
            f"{site}polls/__init__.py": "",
            f"{site}polls/tests.py": case,
            f"{site}apps/shop/__init__.py": "",
            f"{site}apps/shop/tests.py": case,
        }
    )
    locked.run()
    assert locked.log("test:.") == f"/workspace/{site}".rstrip("/") + " test . apps.shop.tests\n"
    assert "scripts/test_connection.py" in notes(locked)


@pytest.mark.parametrize(
    "files",
    [
        {"docs/conftest.py": ""},
        {"pytest.ini": "[pytest]\naddopts = --markdown-docs\n"},
        *(
            {".keyrun/ci.star": f'{LOAD}python_test(name = "test:.", args = {args})'}
            for args in ('["--doctest-glob=*.md"]', '["tests", "docs"]')
        ),
    ],
)
def test_documents_that_pytest_collects_are_inputs(locked, files):
    locked.write({"pyproject.toml": manifest("a"), "tests/test_a.py": check(), "docs/use.md": "", **files})
    assert moved_by(locked, append(locked, "docs/use.md")) == {"test:."}


@pytest.mark.parametrize("root", [{}, {"requirements.txt": ""}, {"pytest.ini": "[pytest]\ntestpaths = test_top.py\n"}])
def test_a_project_that_is_taken_for_an_example_says_so(locked, root):
    locked.write({"test_top.py": check()} if "pytest.ini" in root else {}).write(root)
    for folder in ("api", "mail-templates", "{{name}}"):
        locked.write({f"{folder}/pyproject.toml": manifest("a"), f"{folder}/tests/test_it.py": check()})
    locked.write({"{{name}}/pyproject.toml": "{% if name %}"})
    assert 'workdir = "mail-templates"' in notes(locked)
    assert not locked.define('discover(exclude = ["mail-templates"])').plan()["notes"]


def test_a_test_that_would_skip_without_a_tool_of_the_default_group_gets_it(locked, pypi):
    test = "import pytest\ndef test_it():\n    pytest.importorskip('sphinx')\n"
    locked.write({"pyproject.toml": manifest("a", rest='[dependency-groups]\ndev = ["sphinx"]\n'), "test_a.py": test})
    locked.run()
    assert "1 passed" in locked.log("test:.")


def test_a_member_with_nothing_to_collect_gets_no_task(locked):
    root = '[tool.uv.workspace]\nmembers = ["p/*"]\n[tool.pytest.ini_options]\naddopts = "--doctest-modules"\n'
    locked.write({"pyproject.toml": manifest("root", rest=root), "p/a/a.py": '""">>> 1\n1"""', "p/b/b.py": ""})
    locked.write({f"p/{name}/pyproject.toml": manifest(name) for name in "ab"})
    assert set(fingerprints(locked)) == {"test:p/a"}
