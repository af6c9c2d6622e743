from contextlib import ExitStack, closing

import pytest

from tests.support.pools import SETTINGS, GitHubPool
from tests.support.site import Site


@pytest.fixture(scope="package")
def pooled(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("pooled"), **SETTINGS) as site:
        yield site


@pytest.fixture
def cleanup(hub):
    """Pools go before the stand-in does."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def new_pool(pooled, hub, cleanup):
    return lambda **settings: cleanup.enter_context(closing(GitHubPool(pooled, hub, **settings)))


@pytest.fixture
def pool(new_pool):
    return new_pool()
