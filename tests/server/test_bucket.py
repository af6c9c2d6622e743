"""S3's errors and limits, as its reference words them."""

import pytest

from keyrun.model.errors import MachineError
from keyrun.model.units import GIB, MIB, TIB
from keyrun.store.blobs import BadBlob
from keyrun.store.bucket import BucketBlobs, open_bucket, part_size
from tests.support.scripted import scripted

DIGEST = "a" * 64


def refusal(status, code):
    return status, {}, f'<?xml version="1.0" encoding="UTF-8"?>\n<Error><Code>{code}</Code></Error>'.encode()


@pytest.fixture
def s3(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "name")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    with scripted((200, {}, b"<ListBucketResult></ListBucketResult>")) as server:
        bucket = open_bucket("s3://b", server.url, "us-east-1")
        server.blobs = BucketBlobs(str(tmp_path), str(tmp_path), bucket, "blobs")
        yield server


def test_a_missing_object_has_been_evicted_and_is_deleted_by_its_own_address(s3):
    s3.answers[:] = [refusal(404, "NoSuchKey")]
    with pytest.raises(BadBlob):
        s3.blobs.read(DIGEST)
    s3.blobs.delete(DIGEST)
    assert s3.received.queue[-1][0] == f"/b/blobs/aa/{DIGEST}"


@pytest.mark.parametrize(("status", "code"), [(404, "NoSuchBucket"), (403, "InvalidAccessKeyId")])
def test_any_other_refusal_is_an_outage_that_names_its_reason(s3, status, code):
    s3.answers[:] = [refusal(status, code)]
    for call, argument in ((s3.blobs.read, DIGEST), (s3.blobs.put, b"x"), (s3.blobs.delete, DIGEST)):
        with pytest.raises(MachineError, match=code) as raised:
            call(argument)
        assert raised.value.code == "bucket_unavailable"


@pytest.mark.parametrize("size", [0, GIB, 50_000 * MIB + 1, 5 * TIB])
def test_a_blob_of_any_size_fits_one_upload(size):
    assert 5 * MIB <= part_size(size) <= 5 * GIB and part_size(size) * 10_000 >= size
