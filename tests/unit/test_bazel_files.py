import pytest

from keyrun.define.analysis.bazel import Scan, scan


@pytest.mark.parametrize(
    ("text", "has_tests"),
    [
        ('cc_test(name = "t")\n', True),
        ('py_test(\r\n    name = "t",\r\n    srcs = glob(["*.py"]),\r\n)\r\n', True),
        ("[\n    sh_test(\n        name = n,\n    )\n    for n in NAMES\n]\n", True),
        ('load(":a.bzl", "cc_test")\n# cc_test(name = "t")\ncc_library(name = "x_test(y)")\n', False),
        ('cc_test(\n    name = "t",\n    tags = ["manual"],\n)\n', False),
        ('cc_test(name = "t", tags = ["manual"])\ncc_test(name = "u")\n', True),
    ],
)
def test_tests_that_a_wildcard_would_run(text, has_tests):
    assert Scan(*scan(text)).has_tests == has_tests


def test_hosts_come_from_strings_and_not_from_prose():
    text = '"""https://doc.example"""\n# "https://comment.example"\nget(urls = ["https://u@Files.example:8443/a#b"])'
    assert Scan(*scan(text)).hosts == {"files.example:8443"}
