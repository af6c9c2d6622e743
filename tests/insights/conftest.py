import os

import pytest

from tests.support.github import github
from tests.support.insights import SLUG, User, login


@pytest.fixture
def hub(tmp_path):
    with github(tmp_path / "github") as hub:
        yield hub


@pytest.fixture
def repo(hub):
    return hub.with_actions(SLUG, files={"tests/test_app.py": "", "src/app.c": ""})


@pytest.fixture
def user(hub, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.upper().endswith("_PROXY") or name.startswith(("GH_", "GITHUB_"))]:
        monkeypatch.delenv(name)
    for name, value in (login(hub) | {"KEYRUN_HOME": str(tmp_path / "home")}).items():
        monkeypatch.setenv(name, value)
    return User(hub, tmp_path)
