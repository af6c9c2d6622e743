import pytest

from tests.support import services
from tests.support.gitea import gitea
from tests.support.github import github
from tests.support.site import Site

ALSO_SCALED_IN_CI = ("test_runs.py", "test_faults.py", "test_operation.py", "test_workers.py", "test_admission.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each shared server runs in one of pytest's processes only, for even an idle one takes processor time."""
    for item in items:
        used = {*item.fixturenames, item.callspec.params.get("site") if hasattr(item, "callspec") else None}
        if shared := next(
            (
                name
                for name in ("scaled", "single", "bare", "served", "cached", "pooled", "two_classes")
                if name in used
            ),
            None,
        ):
            item.add_marker(pytest.mark.xdist_group(shared))
        if "scaled" in used and "site" in item.fixturenames and item.path.name not in ALSO_SCALED_IN_CI:
            item.add_marker(pytest.mark.slow_servers)


@pytest.fixture(scope="session")
def gitea_server(tmp_path_factory):
    with gitea(tmp_path_factory.mktemp("gitea")) as server:
        yield server


@pytest.fixture
def hub(tmp_path):
    with github(tmp_path / "github") as hub:
        yield hub


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    with services.postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with services.minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(scope="package")
def single(tmp_path_factory):
    """What `keyrun serve` is with no set-up: SQLite, local disk and its own worker."""
    with Site(tmp_path_factory.mktemp("single")) as site:
        yield site


@pytest.fixture(scope="package")
def scaled(tmp_path_factory, postgres, minio):
    """PostgreSQL, MinIO, two servers and three workers."""
    with Site(tmp_path_factory.mktemp("scaled"), database=postgres.new_database(), minio=minio) as site:
        yield site


@pytest.fixture(scope="package")
def bare(tmp_path_factory):
    """With no worker, for tests that play one."""
    with Site(tmp_path_factory.mktemp("bare"), worker={"enabled": False}, lease="10m", pools={"poll": "1s"}) as site:
        yield site


@pytest.fixture(params=["single", "scaled"])
def site(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def projects_are_removed(request):
    """Or a site would go on polling for each test that has used it."""
    yield
    for name in {"single", "scaled", "bare", "site"}.intersection(request.node.funcargs):
        site = request.node.funcargs[name]
        for repo in site.api("GET", "/repos")["repositories"]:
            site.api("DELETE", "/repos", repo=repo["name"])
