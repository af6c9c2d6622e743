"""Why a task is not a hit: the difference between two manifests."""

from collections.abc import Iterator, Mapping
from itertools import islice

from keyrun.model.files import FOLDER, Node, Selection, TreeReader, join
from keyrun.model.ids import Digest
from keyrun.model.results import Reason
from keyrun.model.task import Recipe
from keyrun.model.units import format_duration, format_size
from keyrun.plan.manifest import EnvironmentId, Manifest

MAX_INPUT_REASONS = 100


def differences(
    old: Manifest,
    new: Manifest,
    dep_outputs: Mapping[str, Digest | None],
    toolchains: tuple[str, ...],
    trees: TreeReader,
) -> list[Reason]:
    """`dep_outputs` is by task name, with None for a dependency that has yet to run.

    `trees` raises LookupError for a tree that is gone; its folder is then named instead of a file.
    """
    reasons = changed_files(old, new, trees)
    if not reasons and old.inputs != new.inputs:
        reasons.append(Reason("setting", "inputs", "changed"))
    reasons += _recipe(old.recipe, new.recipe)
    reasons += _environment(old.environment, new.environment, toolchains)
    if old.contract != new.contract:
        reasons.append(Reason("setting", "sandbox contract", f"{old.contract} -> {new.contract}"))
    upstream = [
        Reason("upstream", name, "its outputs changed" if outputs else "it has to run first")
        for name, outputs in dep_outputs.items()
        if outputs not in old.deps
    ]
    if not upstream and set(old.deps) != set(dep_outputs.values()):
        upstream.append(Reason("setting", "deps", "a dependency's outputs are gone"))
    return reasons + upstream


def changed_files(old: Manifest, new: Manifest, trees: TreeReader) -> list[Reason]:
    reasons = list(islice(_inputs(old.inputs, new.inputs, trees), MAX_INPUT_REASONS + 1))
    if len(reasons) > MAX_INPUT_REASONS:
        reasons[-1] = reasons[-1]._replace(detail=f"{reasons[-1].detail}; further files are not listed")
    return reasons


def _recipe(old: Recipe, new: Recipe) -> Iterator[Reason]:
    for field, before, after in zip(Recipe._fields, old, new, strict=True):
        if before == after:
            continue
        if field == "command":
            yield Reason("command", "run", "changed")
        elif field == "env":
            was, now = dict(old.env), dict(new.env)
            for name in sorted(was.keys() | now.keys()):
                if was.get(name) != now.get(name):
                    yield Reason("env", name, _change(name in was, name in now))
        elif field == "timeout_ms":
            limits = (format_duration(recipe.timeout_ms / 1000) for recipe in (old, new))
            yield Reason("setting", "timeout", " -> ".join(limits))
        elif field == "memory":
            yield Reason("setting", field, f"{format_size(old.memory)} -> {format_size(new.memory)}")
        else:
            yield Reason("setting", field, "changed" if isinstance(after, tuple) else f"{before!r} -> {after!r}")


def _environment(old: EnvironmentId, new: EnvironmentId, declared: tuple[str, ...]) -> Iterator[Reason]:
    if old.platform != new.platform:
        yield Reason("setting", "platform", f"{old.platform} -> {new.platform}")
    if old.gpu != new.gpu and new.gpu:
        yield Reason("setting", "gpu", f"{old.gpu or 'none'} -> {new.gpu}")
    if old.root != new.root:
        kind = new.root.partition(":")[0]
        yield Reason("toolchain", {"base": "root", "oci": "oci_root", "host": "host"}[kind], "changed")
    was, now = ({tool.partition("@")[0]: tool.partition("@")[2] for tool in e.tools} for e in (old, new))
    spelling = {toolchain.partition("@")[0]: toolchain for toolchain in declared}
    for name in sorted(was.keys() | now.keys()):
        if was.get(name) != now.get(name):
            both = name in was and name in now
            detail = f"{was[name]} -> {now[name]}" if both else _change(name in was, name in now)
            yield Reason("toolchain", spelling.get(name, name), detail)
    if was == now and old.toolchains != new.toolchains:
        yield Reason("toolchain", ", ".join(declared), "resolved to other packages")


def _change(existed: bool, exists: bool) -> str:
    return "changed" if existed and exists else "added" if exists else "removed"


_Side = Node | dict[str, "_Side"] | None
"""What a selection holds at one path: all of a node, some of a folder, or nothing."""


def _inputs(old: Selection, new: Selection, trees: TreeReader) -> Iterator[Reason]:
    pending: list[tuple[str, _Side, _Side]] = [("", _nest(old), _nest(new))]
    while pending:
        path, before, after = pending.pop()
        if before == after:
            continue
        try:
            was, now = _children(before, trees), _children(after, trees)
        except LookupError:
            yield Reason("input", path or ".", "changed; git no longer has the earlier version")
            continue
        file_before, file_after = (isinstance(s, tuple) and s[0] != FOLDER for s in (before, after))
        if isinstance(before, tuple) and isinstance(after, tuple) and before[1] == after[1]:
            yield Reason("input", path, "its mode changed")
        elif file_before or file_after:
            yield Reason("input", path, _change(file_before, file_after))
        names = sorted(was.keys() | now.keys(), reverse=True)
        pending += [(join(path, name), was.get(name), now.get(name)) for name in names]


def _nest(selection: Selection) -> _Side:
    if "" in selection:
        return selection[""]
    root: dict[str, _Side] = {}
    for path, node in selection.items():
        *folders, name = path.split("/")
        folder = root
        for part in folders:
            inner = folder.setdefault(part, {})
            assert isinstance(inner, dict)
            folder = inner
        folder[name] = node
    return root


def _children(side: _Side, trees: TreeReader) -> Mapping[str, _Side]:
    if isinstance(side, dict):
        return side
    return trees.entries(side[1]) if side and side[0] == FOLDER else {}
