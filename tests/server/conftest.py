import pytest

from tests.support.gitea import gitea


@pytest.fixture(scope="session")
def gitea_server(tmp_path_factory):
    with gitea(tmp_path_factory.mktemp("gitea")) as server:
        yield server
