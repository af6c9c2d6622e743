import pytest

from tests.support.github import github
from tests.support.insights import SLUG
from tests.support.machine import Machine


@pytest.fixture
def hub(tmp_path):
    with github(tmp_path / "github") as hub:
        yield hub


@pytest.fixture
def repo(hub):
    return hub.with_actions(SLUG)


@pytest.fixture
def machine(hub, repo, tmp_path):
    return Machine(tmp_path, hub)
