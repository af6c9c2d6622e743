"""The lockfile that a project's packages come from, of either kind."""

from keyrun.define.analysis.python import poetry as python_poetry
from keyrun.define.analysis.python import uv as python_uv
from keyrun.define.analysis.python.layout import workspace_root
from keyrun.define.analysis.python.manifests import pyproject, table
from keyrun.define.analysis.python.markers import allows
from keyrun.define.analysis.python.needs import Need
from keyrun.define.analysis.view import View
from keyrun.model.files import join

Lock = python_uv.Lock | python_poetry.Lock


def lock_of(view: View, folder: str) -> Lock | None:
    uv, poetry = join(workspace_root(view, folder), "uv.lock"), join(folder, "poetry.lock")
    if view.is_file(poetry) and (table(pyproject(view, folder), "tool.poetry") or not view.is_file(uv)):
        return view.parsed(poetry, python_poetry.lock)
    return view.parsed(uv, python_uv.lock) if view.is_file(uv) else None


def pins(lock: Lock | None, wanted: Need) -> bool:
    """False too if the manifest has moved on to versions that the lockfile does not have."""
    if lock is None or wanted.is_constraint or wanted.name not in lock.packages:
        return False
    if wanted.marker or (isinstance(lock, python_uv.Lock) and wanted.name in lock.overridden):
        return True
    return any(allows(wanted.versions, each["version"]) for each in lock.packages[wanted.name] if "version" in each)
