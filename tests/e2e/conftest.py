import json
import os
import uuid

import pytest

from tests.support.prepare import LOCK, PROGRAMS
from tests.support.repo import Repo, clean_env
from tests.support.servers import Channel, serve


@pytest.fixture(scope="session", autouse=True)
def programs():
    """Paths of the helper programs that scripts/test fetched."""
    assert PROGRAMS.exists(), "run the tests with scripts/test"
    return json.loads(PROGRAMS.read_text())


@pytest.fixture
def repo(tmp_path):
    return Repo.create(tmp_path / "repo", clean_env(tmp_path))


@pytest.fixture
def locked(repo):
    """With pins for the real git and PostgreSQL."""
    return repo.write({".keyrun/lock": LOCK.read_bytes()})


@pytest.fixture
def channel(repo, tmp_path):
    with serve(tmp_path / "channel") as port:
        repo.env["CONDA_CHANNEL_ALIAS"] = f"http://127.0.0.1:{port}"
        yield Channel(tmp_path / "channel")


@pytest.fixture
def unique():
    """A word that no other test, process or cache has."""
    return f"t{uuid.uuid4().hex[:12]}"


@pytest.fixture
def unavailable():
    """Skips on a developer's machine, and fails in CI."""
    return pytest.fail if os.environ.get("CI") else pytest.skip
