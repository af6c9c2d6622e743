# What keeps a test runner to one shard. Each asks the runner for its tests, so none can be left out. Those that the
# plan does not place are dealt out in the order of their names.

# `pick 1` passes on this shard's names, and `pick 0` the others'. A second argument moves the start of the deal.
PICK = r'''
pick() {
  LC_ALL=C sort -u | awk -v own="$1" -v dealt="${2:-0}" '
    BEGIN {
      plan = ENVIRON["KEYRUN_SHARD_PLAN"]
      while (plan != "" && (getline row < plan) > 0) { split(row, part, "\t"); placed[part[2]] = part[1] }
    }
    { shard = ($0 in placed) ? placed[$0] : dealt++ % ENVIRON["KEYRUN_SHARD_COUNT"] }
    (shard == ENVIRON["KEYRUN_SHARD_INDEX"]) == own'
}
'''.strip()

# cargo starts each test program through this one.
CARGO_RUNNER = "\n".join([
    "cat >/tmp/keyrun-shard <<'END'",
    "#!/bin/bash",
    "set -euo pipefail",
    PICK,
    r'''
if [[ $1 = *rustdoctest* ]]; then exec "$@"; fi
if ! grep -qa RUST_TEST_THREADS "$1"; then  # it has a harness of its own, and cannot be divided
  if [ "$KEYRUN_SHARD_INDEX" = 0 ]; then exec "$@"; fi
  exit
fi
start=$(basename "${1%-*}" | cksum | cut -c1-4)
listed=$("$@" --list | sed -n 's/: \(test\|benchmark\)$//p' | pick 1 "$start")
mapfile -t own <<<"${listed:-(none)}"
for word in "${@:2}"; do  # a filter that is a test's whole name would select it in every shard
  if [[ $word != -* ]] && ! grep -qxF -e "$word" <<<"$listed"; then set -- "$@" --skip "$word"; fi
done
if [[ " $* " != *" --exact "* ]]; then set -- "$@" --exact; fi
exec "$@" "${own[@]}"
END
chmod +x /tmp/keyrun-shard
'''.strip(),
])

# It starts a command that ends in --shard. --passWithNoTests would also pass a project or a file with no test, so it is
# only for a shard that got no file. The first gets one if there is any, and vitest wants no more shards than files.
# Its refusal would pass for the first error, so output is held back until tests are seen to run.
JS_SHARD = r'''
cat >/tmp/keyrun-shard <<'END'
set -o pipefail
own=$((KEYRUN_SHARD_INDEX + 1))
"$@" "$own/$KEYRUN_SHARD_COUNT" 2>&1 | awk '
  /No test(s| files) found, exiting with code 1/ { print 0 >"/tmp/keyrun-files" }
  !shown && /Error.*--shard.* Resolved [1-9][0-9]* test files/ {
    sub(/.*Resolved /, ""); print $1 >"/tmp/keyrun-files"; refused = 1
  }
  refused { next }
  { held = held $0 "\n" }
  shown || NR > 30 || /PASS|FAIL|stdout|stderr|✓|❯/ { printf "%s", held; held = ""; shown = 1; fflush() }
  END { if (!refused) printf "%s", held }' && exit
status=$? files=$(tail -1 /tmp/keyrun-files 2>/dev/null)
if [ "$own" -le "${files:-0}" ]; then exec "$@" "$own/$files"; fi
if [ "$own" != 1 ] && [ "$files" ]; then
  exec "$@" "$own/$KEYRUN_SHARD_COUNT" --passWithNoTests
fi
exit $status
END
'''.strip()

PYTHON_MODULE = r'''
mkdir /tmp/keyrun-shard && export PYTHONPATH="${PYTHONPATH:+$PYTHONPATH:}/tmp/keyrun-shard"
cat >/tmp/keyrun-shard/keyrun_shard.py <<'END'
import itertools
import os
import re
import sys
import unittest

HAS_TESTS = "/tmp/keyrun-shard/has-tests"


def own(tests, unit):
    placed = {}
    if "KEYRUN_SHARD_PLAN" in os.environ:
        with open(os.environ["KEYRUN_SHARD_PLAN"], encoding="utf-8") as plan:
            placed = {name: int(index) for index, name in (line.rstrip("\n").split("\t", 1) for line in plan)}
    deal = itertools.cycle(range(int(os.environ["KEYRUN_SHARD_COUNT"])))
    placed.update(zip(sorted(set(map(unit, tests)) - set(placed)), deal))
    return [test for test in tests if placed[unit(test)] == int(os.environ["KEYRUN_SHARD_INDEX"])]


def pytest_collection_modifyitems(config, items):
    def unit(item):  # without parameters, which may differ from run to run
        path = os.path.relpath(str(getattr(item, "path", None) or item.fspath), "/workspace")
        return path + "#" + re.split(r"::|\[", item.nodeid.partition("::")[2])[0]

    yield  # to -k, -m and the project's own hooks
    if items:
        open(HAS_TESTS, "w").close()
    kept = set(own(items, unit))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


if "_pytest" in sys.modules:
    import pytest

    pytest.hookimpl(hookwrapper=True)(pytest_collection_modifyitems)


def pytest_sessionfinish(session):
    if session.exitstatus == 5 and os.path.exists(HAS_TESTS):
        session.exitstatus = 0


def flat(suite):
    return [test for each in suite for test in (flat(each) if isinstance(each, unittest.TestSuite) else [each])]


def own_suite(suite):
    return unittest.TestSuite(own(flat(suite), lambda test: type(test).__module__ + "." + type(test).__qualname__))


class Program(unittest.TestProgram):
    def runTests(self):
        has_tests, self.test = self.test.countTestCases(), own_suite(self.test)
        if has_tests and not self.test.countTestCases():
            sys.exit(0)
        super().runTests()


def __getattr__(name):
    if name != "Django":
        raise AttributeError(name)
    from django.conf import settings
    from django.test.utils import get_runner

    class Django(get_runner(settings)):
        def run_suite(self, suite, **options):
            return super().run_suite(own_suite(suite), **options)

    return Django


if __name__ == "__main__":
    Program(module=None)
END
'''.strip()
