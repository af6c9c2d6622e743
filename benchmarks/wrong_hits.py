"""Random edits on main, after each of which the hits are compared with what the scripts do without keyrun."""

import random
import shutil
import subprocess
from collections.abc import Iterator
from graphlib import TopologicalSorter
from hashlib import sha256
from pathlib import Path

from benchmarks.engine import expect, row
from benchmarks.stage import NAME, PACKAGES, Stage, source


def measure(stage: Stage, clone: Path, chance: random.Random, wanted: int) -> None:
    """A hit counts only once its package, or one that it is built on, has been edited: no other could be wrong."""
    stage.site.api("PATCH", "/repos", repo=NAME, body={"verified": False})
    checked, just_reached, wrong, edited, undo, reached, keys = 0, 0, 0, 0, {}, set(), set()
    while checked < wanted:
        edits = dict(_random_edits(stage, chance))
        known = set(stage.git("ls-tree", "-r", "--name-only", "main").split())
        undone, undo = undo, {path: stage.read(path) if path in known else None for path in edits}
        edits = dict(list(undone.items())[::2]) | edits
        touched = {_package(path.split("/")[1]) for path in edits if not path.endswith("NOTES")}
        touched |= stage.above(touched)
        reached |= touched
        run = stage.ended(stage.push("main", edits)[0], 0.5)["run"]
        tasks = [task for task in stage.site.api("GET", f"/runs/{run}")["tasks"] if _package(task["task"]) in reached]
        hits = {task["task"]: task["key"] for task in tasks if task["source"] == "hit"}
        keys.update(hits.values())
        afresh = _without_keyrun(stage, clone)
        wrong += sum(afresh[task] != _outputs(stage, run, task) for task in hits)
        checked, edited = checked + len(hits), edited + len(edits)
        just_reached += sum(_package(task) in touched for task in hits)
    label = f"Wrong results among {checked:,} hits re-run after {edited} random edits"
    row(label, str(wrong), f"Of {len(keys):,} keys. {just_reached:,} were at or above an edit of their own push", "")
    expect(wrong, 0)


def _package(name: str) -> int:
    return int(name[-4:])


def _random_edits(stage: Stage, chance: random.Random) -> Iterator[tuple[str, str | None]]:
    read, unique = stage.read, chance.getrandbits(64)
    for package in chance.sample(range(500, PACKAGES), 20):
        folder, file = f"packages/p{package:04d}", source(package, f"f{chance.randrange(1, 50):03d}")
        if not stage.git("ls-tree", "main", file):
            continue
        yield from chance.choice(
            [
                {file: f"{read(file)}// {unique}\n"},
                {file: f"{read(file)}x = {unique};\n"},
                {file: read(file).replace("v1 ", "w1 ")},
                {file: None},
                {file: None, source(package, f"z{unique}"): read(file)},
                {source(package, f"a{unique}"): "y = 1;\n"},
                {f"{folder}/build.sh": f"{read(f'{folder}/build.sh')}echo {unique} >> dist/out.txt\n"},
                {f"{folder}/test.sh": f"{read(f'{folder}/test.sh')}: {unique}\n"},
                {file: f"{read(file)}// FAIL_TEST\n"},
                {f"{folder}/test.sh": f"{read(f'{folder}/test.sh')}exit 1\n"},
                {f"{folder}/NOTES": f"{unique}\n"},
            ]
        ).items()


def _without_keyrun(stage: Stage, clone: Path) -> dict[str, list[str] | None]:
    """Runs every script in a plain clone. By task: the digests of what it wrote, or None if it failed."""
    stage.clone("main", clone)
    found = {}
    for package in TopologicalSorter(stage.needs).static_order():
        folder = clone / f"packages/p{package:04d}"
        for verb in ("build", "test"):
            failed = subprocess.run(["sh", f"{verb}.sh"], cwd=folder, capture_output=True).returncode
            written = [folder / "dist/out.txt"] * (verb == "build")
            found[f"{verb}:{folder.name}"] = None if failed else [sha256(f.read_bytes()).hexdigest() for f in written]
    shutil.rmtree(clone)
    return found


def _outputs(stage: Stage, run: str, task: str) -> list[str]:
    return [stage.output_digest(run, _package(task))] if task.startswith("build:") else []
