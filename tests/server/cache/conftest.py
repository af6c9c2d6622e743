import itertools
from pathlib import Path

import pytest

from tests.support.actions_oidc import Provider
from tests.support.cache import Cached, Identity
from tests.support.mirrored import mirroring

TIGHT = {"shared": "40KiB", "overlay": "30KiB", "overlays": "60KiB"}
_TIGHT_NUMBERS, _HOSTED_NUMBERS = itertools.count(), itertools.count()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.cache)


@pytest.fixture(scope="package")
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="package")
def cached(tmp_path_factory, provider):
    """The repositories tight-0 to tight-9 have room for a few entries of 9 KiB, and hosted-N take OIDC tokens."""
    repos = {f"tight-{n}": TIGHT for n in range(10)}
    hosted = {"oidc_issuer": provider.url, "prebuilds": [".github/workflows/warm.yml"]}
    repos |= {f"hosted-{n}": hosted for n in range(30)}
    with mirroring(tmp_path_factory.mktemp("cached"), repos=repos) as site:
        yield site


@pytest.fixture
def repo(cached, tmp_path):
    return Cached(cached, tmp_path)


@pytest.fixture
def tight(cached, tmp_path):
    return Cached(cached, tmp_path, f"tight-{next(_TIGHT_NUMBERS)}")


class Hosted(Cached):
    """On the GitHub stand-in, with the pull requests `members` and `forked`."""

    def __init__(self, site, folder, hub, provider):
        super().__init__(site, folder, f"hosted-{next(_HOSTED_NUMBERS)}")
        self.provider, self.slug = provider, f"octo/{self.name}"
        hub.with_actions(self.slug)
        self.members, self.forked = (
            f"refs/pull/{hub.pull_at(self.slug, 'a' * 40, fork=f)}/merge" for f in (False, True)
        )
        self._where = {"name": self.name, "url": f"{hub.url}/{self.slug}", "token": hub.token}
        self.add()

    def add(self):
        self.site.api("POST", "/repos", body=self._where | {"insights_only": True, "release": ["release/*"]})

    def oidc(self, event, ref="refs/heads/main", **changes):
        return self.provider.token(changes.pop("aud", self.site.url), self.slug, event, ref, **changes)

    def job(self, *about, **changes):
        session = self.site.api("POST", "/cache/sessions", self.oidc(*about, **changes), body={})
        job = Identity(self.site, session["token"], session["writer"])
        job.token_class = session["token_class"]
        return job


@pytest.fixture
def hosted(cached, tmp_path, hub, provider):
    yield (hosted := Hosted(cached, tmp_path, hub, provider))
    cached.api("DELETE", "/repos", repo=hosted.name)
