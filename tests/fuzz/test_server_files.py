"""Files that people or their tasks write, and a server reads."""

import json
import tempfile
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import pytest

from keyrun.cache.gateway.wiring import Unwired
from keyrun.cache.protocols.oci import containers
from keyrun.ci.config import read_config
from keyrun.ci.delivery.layouts import of_outputs
from keyrun.egress.settings.common import BadSetting, read_toml
from keyrun.model.errors import UsageError
from keyrun.model.files import FILE, File
from keyrun.store.blobs import Blobs
from keyrun.store.trees import put_tree
from tests.fuzz.mutation import fuzzed

SETTINGS = """\
public_url = "https://ci.example.org"
database = "postgresql://keyrun@db.internal/keyrun"
master_key_file = "master.key"
lease = "1m 30s"
host_paths = ["/usr"]
bucket = {url = "s3://keyrun/a", endpoint = "https://minio.internal"}
[lanes.agents]
cap = 8
[prices]
vcpu_hour_usd = 0.04
[keep]
logs_days = 30
[requests]
per_token = "600/10 seconds"
max_upload = "10GiB"
[cache.repos.app]
shared = "5 GiB"
"""
PAST_TOMLLIB = ["a = " + "[" * 2000, "a = " + "9" * 5000]
"""It raises other errors than its own for these."""


def digest_of(data):
    return f"sha256:{sha256(data).hexdigest()}"


LAYER, CONFIG = b"a layer", b"{}"
MANIFEST = json.dumps({"config": {"digest": digest_of(CONFIG)}, "layers": [{"digest": digest_of(LAYER)}]})
INDEX = json.dumps({"schemaVersion": 2, "manifests": [{"digest": digest_of(MANIFEST.encode())}]})


def layout_of(folder, index, *documents):
    blobs = Blobs(f"{folder}/blobs", folder)
    files = {f"blobs/{digest_of(each).replace(':', '/')}": each for each in (LAYER, CONFIG, *documents)}
    files |= {"oci-layout": b"{}", "index.json": index}
    tree = put_tree(blobs, [File(f"out/{path}", FILE, blobs.put(data), len(data)) for path, data in files.items()])
    return of_outputs(blobs, tree, "linux/amd64", f"{folder}/layout")


@fuzzed([SETTINGS], *PAST_TOMLLIB, inputs=200)
def test_a_servers_settings(data):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "keyrun.toml")).write_bytes(data)
        try:
            config = read_config(str(path))
        except UsageError as error:
            assert error.code == "bad_config"
        else:
            assert config.lease > 0 and config.limits and config.rates and config.cache.quotas


@pytest.mark.parametrize("text", PAST_TOMLLIB, ids=["deep", "long"])
def test_other_tools_settings_get_their_message_too(text, tmp_path, monkeypatch):
    (path := tmp_path / "settings.toml").write_text(text)
    with pytest.raises(BadSetting, match="its syntax is wrong"):
        read_toml(str(path))
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(path))
    with pytest.raises(Unwired, match="cannot be read"):
        containers(None)


@fuzzed([INDEX])
def test_a_layout_is_taken_only_for_an_image_that_it_holds(data):
    with tempfile.TemporaryDirectory() as folder, suppress(UsageError):
        assert layout_of(folder, data, MANIFEST.encode()).digest == digest_of(MANIFEST.encode())


@fuzzed([MANIFEST])
def test_a_layout_that_is_taken_has_all_its_layers(data):
    index = json.dumps({"manifests": [{"digest": digest_of(data)}]}).encode()
    with tempfile.TemporaryDirectory() as folder, suppress(UsageError):
        layout = layout_of(folder, index, data, MANIFEST.encode())
        assert all(digest_of(layout.blob(each["digest"])) == each["digest"] for each in layout.layers)


def test_the_samples_are_taken(tmp_path):
    (tmp_path / "keyrun.toml").write_text(SETTINGS)
    assert read_config(str(tmp_path / "keyrun.toml")).lease == 90
    assert layout_of(str(tmp_path), INDEX.encode(), MANIFEST.encode()).layers == [{"digest": digest_of(LAYER)}]
