"""The daily sweep, at times that a running server would have to wait for."""

import time
from contextlib import closing

import pytest

from keyrun.cache.entries import Entry
from keyrun.cache.server import upkeep, writers
from keyrun.cache.server.quotas import Quota, Quotas
from keyrun.cache.server.site import Site
from keyrun.db.server import Database
from keyrun.db.upgrade import upgrade
from keyrun.signing.dsse import Signer
from keyrun.store.blobs import Blobs
from tests.support.cache_protocols import sha

HOUR, DAY = 3600, 24 * 3600


@pytest.fixture
def site_with(tmp_path):
    def site_with(shared):
        blobs = Blobs(str(tmp_path / "blobs"), str(tmp_path))
        return Site(db, blobs, str(tmp_path), Quotas(Quota(shared), {}, 0), Signer(bytes(32)), 300)

    with closing(Database(f"sqlite:///{tmp_path}/records.db")) as db:
        upgrade(db, "head")
        yield site_with


def new_writer(site):
    return writers.create(site.db, "app", "protected", "hand", name="n", made_by="m", expires_at=None)[1].id


def store(site, data, writer=None):
    """With no writer it gets no record, as when a server dies between the two."""
    with open(path := f"{site.staging}/incoming", "wb") as stream:
        stream.write(data)
    if writer:
        site.keep(
            Entry("shared app", "turbo", sha(data), sha(data), len(data), "", writer), path, "shared app", replace=True
        )
    else:
        site.disk.adopt(path, sha(data), len(data))
    return sha(data)


def test_a_blob_with_no_record_goes_once_no_upload_can_still_be_about_to_name_it(site_with):
    site = site_with(1 << 20)
    kept, orphan = store(site, b"kept", new_writer(site)), store(site, b"orphan")
    upkeep.sweep(site, time.time())
    assert site.disk.has(orphan)
    upkeep.sweep(site, time.time() + 2 * HOUR)
    assert site.disk.has(kept) and not site.disk.has(orphan)


def test_a_quota_that_was_lowered_takes_the_oldest_and_a_writer_is_remembered_while_it_has_entries(site_with):
    site = site_with(1 << 20)
    first, second = new_writer(site), new_writer(site)
    older, newer = store(site, b"older", first), store(site, b"newer", second)
    for writer in (first, second):
        site.end(writer, "revoked")
    upkeep.sweep(site := site_with(1500), time.time() + 91 * DAY)
    assert site.disk.has(newer) and not site.disk.has(older)
    assert site.db.column("SELECT id FROM cache_writers") == [second]
