import pytest

from keyrun.model.units import GIB
from keyrun.pools.labels import Machine, read_label, read_machine

pytestmark = pytest.mark.pools


@pytest.mark.parametrize(
    ("label", "read"),
    {
        "keyrun-8c": ("8c", "people"),
        "Keyrun-16C-Main": ("16c", "main"),
        "keyrun-forks-4c-release": ("forks-4c", "release"),
        "keyrun-4c-agent": ("4c", "agents"),
        "keyrun-4c-agent-copilot-swe-agent[bot]": ("4c", "agents"),
        "keyrun-4c-agent-x-main": ("4c", "agents"),
        "ubuntu-latest": None,
        "keyrun-4c:docker://x": None,
    }.items(),
)
def test_a_label_names_a_size_and_asks_for_a_lane(label, read):
    assert read_label(label) == read


def test_sizes_have_4_gib_for_each_vcpu_unless_they_say_otherwise():
    assert read_machine("16c") == Machine("16c", 16, 64 * GIB)
    assert read_machine(" keyrun-GPU = 8c, 48GiB, 2 gpus, kvm") == Machine("gpu", 8, 48 * GIB, 2, True)
    for wrong in ("", "0c", "big", "8c,64GiB", "main=4c", "x-agent=4c", "x=4c,64", "x=4c,fast"):
        with pytest.raises(ValueError):
            read_machine(wrong)
