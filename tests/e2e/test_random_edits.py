"""Random graphs and random edits: a run that uses the store always equals one that starts empty."""

import json
import os
import random
import shutil
import sys

import pytest

from tests.support.repo import Repo

SEEDS = range(int(os.environ.get("KEYRUN_TEST_SEEDS", "3")))
PATHS = [f"{folder}{name}" for folder in ("", "a/", "a/deep/", "b/") for name in ("x.txt", "y.md", ".z")]
PATTERNS = ["a/*", "b/**", "*.txt", "**/*.md", "a/**/x.txt", "{a,b}/.z", "!a/deep", "!**/y.md", "[ab]"]
# All that a task can see goes into its output, but for comment lines, which make early cut-offs.
SCRIPT = """
seen=$(cd /workspace; find . ! -type d -printf '%p %y %m %l\\n' | sort; find . -type f | sort | xargs -r sed '/^#/d')
mkdir -p /workspace/out
echo "$seen $PWD ${FLAVOUR-} $KEYRUN_CPUS SALT" | sha256sum > /workspace/out/NAME
"""

WITHOUT_FIELD = """
import json, sys
from keyrun.plan import manifest
from keyrun.cli.main import main
field, whole = sys.argv.pop(1), manifest.encode_own
if field == "deps":
    manifest._with_deps = lambda name, deps, own, whole=manifest._with_deps: whole(name, (), own)
else:
    manifest.encode_own = lambda m: json.dumps(json.loads(whole(m)) | {field: []}).encode()
main()
"""


class World:
    def __init__(self, repo, seed):
        self.repo = repo
        self.random = random.Random(seed)
        self.tasks = {}
        for number in range(self.random.randint(4, 7)):
            self.tasks[f"t{number}"] = {"salt": 0, "env": {}, "workdir": ".", "cpus": 1}
            self.rewire(f"t{number}")
            self.reselect(f"t{number}")
        for path in self.random.sample(PATHS, 8):
            repo.write({path: "start\n"})

    def edit(self):
        task = self.random.choice(list(self.tasks))
        edits = [self.rewrite] * 3 + [self.comment, self.remove, self.rename, self.chmod, self.link, self.commit]
        edits += [self.rewire, self.reselect, self.recommand, self.set_env, self.set_env, self.resettle]
        self.random.choice(edits)(task)

    def any_file(self):
        path = self.repo.path / self.random.choice(PATHS)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():
            path.unlink()
        path.touch()
        return path

    def rewrite(self, _):
        self.any_file().write_text(f"{self.random.randrange(3)}\n")  # few values, so that old states return

    def comment(self, _):
        path = self.any_file()
        path.write_text(f"# {self.random.random()}\n{path.read_text()}")

    def remove(self, _):
        self.any_file().unlink()

    def rename(self, _):
        self.any_file().replace(self.any_file())

    def chmod(self, _):
        path = self.any_file()
        path.chmod(path.stat().st_mode ^ 0o111)

    def link(self, _):
        path = self.any_file()
        path.unlink()
        path.symlink_to(self.random.choice(["nowhere", "elsewhere"]))

    def commit(self, _):
        self.repo.commit()

    def rewire(self, task):
        earlier = [name for name in self.tasks if name < task]
        self.tasks[task]["deps"] = self.random.sample(earlier, self.random.randint(0, min(2, len(earlier))))

    def reselect(self, task):
        self.tasks[task]["inputs"] = self.random.sample(PATTERNS, self.random.randint(1, 3))

    def recommand(self, task):
        self.tasks[task]["salt"] = self.random.randrange(3)

    def set_env(self, task):
        self.tasks[task]["env"] = {"FLAVOUR": self.random.choice("abc")}

    def resettle(self, task):
        self.tasks[task] |= {"workdir": self.random.choice([".", "a", "c"]), "cpus": self.random.choice([1, 2])}

    def save(self):
        lines = []
        for name, task in self.tasks.items():
            fields = {"name": name, "outputs": [f"out/{name}"], **task}
            fields["run"] = SCRIPT.replace("NAME", name).replace("SALT", str(fields.pop("salt")))
            lines.append(f"task(**{json.dumps(fields)})")
        self.repo.write({".keyrun/ci.star": "\n".join(lines)})


def stale_steps(repo, seed, steps, command=None):
    """Yields, for each step, the tasks whose stored outputs differ from fresh ones, and the number of hits."""
    world = World(repo, seed)
    cached = Repo(repo.path, repo.env, command or repo.command)
    fresh = repo.using(KEYRUN_HOME=repo.home.with_name("fresh"))
    for _ in range(steps):
        for _ in range(world.random.randint(1, 3)):
            world.edit()
        world.save()
        report, truth = cached.run(), fresh.run().each("outputs")
        shutil.rmtree(fresh.home)
        yield (
            [name for name, digest in report.each("outputs").items() if digest != truth[name]],
            report["counts"]["hit"],
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_stored_outputs_equal_a_run_from_scratch(repo, seed):
    steps = list(stale_steps(repo, seed, 12))
    assert [stale for stale, _ in steps] == [[]] * 12
    assert sum(hits for _, hits in steps) > 0


@pytest.mark.parametrize("field", ["env", "inputs", "deps"])
def test_the_property_catches_a_key_with_a_field_left_out(repo, field):
    command = [sys.executable, "-c", WITHOUT_FIELD, field]
    assert any(stale for stale, _ in stale_steps(repo, 0, 40, command))
