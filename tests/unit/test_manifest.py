import json

import pytest

from keyrun.ci.shared_work import SharedWork, shared_work
from keyrun.model.environment import Environment, Package, Root
from keyrun.model.task import Needs, Recipe, Service, Task
from keyrun.plan.manifest import EnvironmentId, Manifest, encode_own, fingerprint_of, identify, key_of

RECIPE = Recipe(
    command=("make", "é"),
    env=(("A", "1"),),
    workdir="sub",
    level="sealed",
    timeout_ms=1000,
    cpus=1,
    memory=1 << 30,
    retries=0,
    services=(Service(("db",), ("ping",), 5),),
    outputs=("out",),
    reports=("junit.xml",),
    git=False,
)
ENVIRONMENT = EnvironmentId("linux/amd64", "base:" + "0" * 64, "1" * 64, ("go@1.26.3",))
MANIFEST = Manifest(RECIPE, ENVIRONMENT, {"src": ("40000", "a" * 40), "\udce9": ("100755", "b" * 40)}, ("2" * 64,), 1)


def test_golden_manifest_key_and_fingerprint():
    """A change here turns every stored result into a miss. If that is meant, raise manifest.VERSION."""
    assert (
        MANIFEST.key
        == key_of(encode_own(MANIFEST), MANIFEST.deps)
        == "d12b2b83190c8c1e809736950c9f4af5b9de3c799d6ddf0387cb161242d074e5"
    )
    assert (
        fingerprint_of(encode_own(MANIFEST), MANIFEST.deps)
        == "f763060fc73d6ebc64a78af60e43df22736629783327e4d02cd1667535a81c71"
    )


def test_a_manifest_is_canonical_json_and_reads_back():
    data = MANIFEST.encode()
    assert data == json.dumps(json.loads(data), sort_keys=True, separators=(",", ":")).encode()
    assert Manifest.decode(data) == MANIFEST


def other(value):
    if isinstance(value, tuple | dict):
        return type(value)() if value else ("x",)
    return not value if isinstance(value, bool) else value + ("x" if isinstance(value, str) else 1)


@pytest.mark.parametrize("field", [*Recipe._fields, *EnvironmentId._fields, "inputs", "deps", "contract"])
def test_every_field_changes_the_key(field):
    def change(part):
        return part._replace(**{field: other(getattr(part, field))}) if field in part._fields else part

    changed = change(MANIFEST)._replace(recipe=change(RECIPE), environment=change(ENVIRONMENT))
    assert changed.key != MANIFEST.key
    shared = SharedWork()
    assert [shared.encode_own(each) for each in (MANIFEST, changed)] == [encode_own(MANIFEST), encode_own(changed)]


def test_what_a_server_shares_between_plans_tells_inputs_apart_and_is_bounded(tmp_path):
    shared = shared_work(str(tmp_path))
    for inputs in ({"a": ("100644", "1")}, {"a": ("100755", "1")}, {"a": ("100644", "2")}, {"b": ("100644", "1")}):
        manifest = MANIFEST._replace(inputs=inputs)
        assert shared.encode_own(manifest) == encode_own(manifest)
    assert shared is shared_work(str(tmp_path)) is not shared_work(str(tmp_path / "other"))
    shared.trees["large"] = dict.fromkeys(range(300_000))
    assert not shared_work(str(tmp_path)).trees and shared.trees


def test_every_field_of_a_task_is_hashed_or_listed_as_describing():
    hashed = {"recipe", "inputs", "needs", "deps", "stamps"}  # stamps through the variables of the recipe
    assert set(Task._fields) == hashed | {"name", "kind", "at", "after"}
    assert set(Needs._fields) == {"toolchains", "image", "host_paths", "platform"}


def test_an_environment_is_its_digests_and_not_its_addresses():
    go = Package("conda-forge", "linux-64/go-1.26.3-h1_0.conda", "3" * 64)
    here = Environment("linux/amd64", Root("oci", "4" * 64, image="a.invalid/x"), ("go@1.26",), (go,))
    there = here._replace(root=here.root._replace(image="b.invalid/y"), toolchains=("go@1",))
    assert identify(here) == identify(there) != identify(here._replace(packages=(go._replace(sha256="5" * 64),)))
    assert Environment.decode(here.encode()) == here
