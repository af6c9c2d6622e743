"""What has been released keeps working: commands, flags, JSON fields, routes, tools, Starlark names and settings."""

import pytest

from tests.released.record import SNAPSHOT, record
from tests.released.snapshot import HEADER, breaks, parse, render
from tests.released.surface import surface

BEFORE = f"""{HEADER}\
command keyrun run :: --isolation='microvm'|'namespaces' --json argument1!=text prints=@Remote|@Run
route POST /runs :: takes=@Wanted
type Remote :: ref=str tasks=@Task[]
type Run :: tasks=@Task[]
type Task :: key=null|str status='FAILED'|'PASSED'
type Wanted :: rev=str
"""


def test_the_surface_is_the_recorded_one():
    now, recorded = surface(), SNAPSHOT.read_text()
    assert breaks(parse(recorded), now) == [], "these were released, and must keep working"
    assert render(now) == recorded, "if this is to be kept for good, run `python -m tests.released.record`"


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("keyrun run", "keyrun go", "command keyrun run is gone"),
        ("--json", "--as-json", "command keyrun run: --json is gone"),
        ("'microvm'|", "", "command keyrun run: --isolation can no longer be 'microvm'"),
        ("--json", "--json --repo!=text", "command keyrun run: --repo is now required"),
        ("rev=", "rev!=", "route POST /runs: takes: rev is now required"),
        ("key=null|str", "key=int|null", "command keyrun run: prints: tasks: key can no longer be str"),
        ("'FAILED'", "'RED'", "command keyrun run: prints: tasks: status can no longer be 'FAILED'"),
        ("Run :: tasks=@Task[]", "Run :: tasks=@Task", "command keyrun run: prints: tasks can no longer be @Task[]"),
        ("Run :: tasks", "Run :: jobs", "command keyrun run: prints: tasks is gone"),
    ],
)
def test_a_break_cannot_be_recorded(tmp_path, old, new, said):
    (snapshot := tmp_path / "surface.txt").write_text(BEFORE)
    with pytest.raises(SystemExit) as refusal:
        record(parse(BEFORE.replace(old, new)), snapshot)
    assert set(str(refusal.value).splitlines()[1:]) == {said}
    assert snapshot.read_text() == BEFORE


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("--json", "--json --quiet"),
        ("argument1!", "argument1"),
        ("'FAILED'", "'FAILED'|'HELD'"),
        ("Task", "TaskRow"),
        ("rev=str\n", "rev=str where=@Where\ntype Where :: branch!=str\n"),
    ],
)
def test_an_addition_is_recorded(tmp_path, old, new):
    (snapshot := tmp_path / "surface.txt").write_text(BEFORE)
    record(parse(BEFORE.replace(old, new)), snapshot)
    assert snapshot.read_text() == BEFORE.replace(old, new)
