import pytest

from keyrun.define.analysis.python import poetry, setup
from keyrun.define.analysis.python.markers import is_for_other_systems
from keyrun.define.analysis.python.needs import need
from keyrun.define.analysis.python.sources import Scan, scan


@pytest.mark.parametrize(
    ("written", "standard"),
    [
        ("^1.2.3", ">=1.2.3,<2"),
        ("^0.2.3", ">=0.2.3,<0.3"),
        ("^0.0", ">=0.0,<0.1"),
        ("~1.2.3", ">=1.2.3,<1.3"),
        ("~=1.2", "~=1.2"),
        ("1.2.*", "==1.2.*"),
        (">= 1, < 2 || 3.0", ">=1,<2||==3.0"),
        ("*", ""),
    ],
)
def test_poetry_constraints_become_specifiers(written, standard):
    assert poetry.specifiers(written) == standard


@pytest.mark.parametrize(
    ("text", "name", "extras", "path"),
    [
        (".[Test]", "", ("test",), "app"),
        ("-e ../lib", "", (), "lib"),
        ("lib[a] @ {root:uri}/../lib", "lib", ("a",), "lib"),
        ("-e file:///${PROJECT_ROOT}/lib#egg=lib", "lib", (), "app/lib"),
        ("Left_Pad[b,a]>=1; python_version < '4'", "left-pad", ("a", "b"), None),
        ("git+https://example.test/lib.git@v1#egg=lib", "lib", (), None),
        ("git+ssh://git@example.test/lib.git", "", (), None),
    ],
)
def test_requirements_name_packages_or_folders(text, name, extras, path):
    found = need(text, "app")
    assert (found.name, found.extras, found.path) == (name, extras, path)


def test_a_requirement_from_git_keeps_its_folder():
    line = need("git+https://example.test/all.git#egg=lib&subdirectory=lib", "").line()
    assert "subdirectory=lib" in line


def test_only_markers_that_no_linux_python_meets_are_dropped():
    assert is_for_other_systems("sys_platform == 'win32' and python_version < '3.12'")
    assert not is_for_other_systems("sys_platform == 'win32' or python_version < '3.9'")
    assert not is_for_other_systems("sys_platform == 'linux' and platform_machine == 'aarch64'")


def test_a_list_that_setup_py_changes_is_not_taken_as_written():
    source = "A = ['a']\nB = ['b']\nB.append('c')\nsetup(install_requires=A + ['d'], tests_require=B)"
    found = setup.setup_py(source, "setup.py")
    assert found == {"install_requires": ["a", "d"], "tests_require": setup.UNKNOWN}


def test_imports_are_found_wherever_they_are_written():
    source = "import a.b as c, d\nfrom e import (\n f, # g\n h)\nfrom . import i\nif x: import j\nimport_module('k')\n"
    found = Scan(*scan(source))
    assert found.always_imported == {"a.b", "d", "e", "e.f", "e.h"}
    assert found.imports == found.always_imported | {"j", "k"}


@pytest.mark.parametrize(
    ("bases", "needs_pytest"), [("", True), ("(Shared)", True), ("(unittest.TestCase)", False), ("(A, DbCase)", False)]
)
def test_a_class_that_unittest_would_pass_over_needs_pytest(bases, needs_pytest):
    assert Scan(*scan(f"class TestIt{bases}:\n    def test_a(self): ...\n")).has_plain_tests == needs_pytest
