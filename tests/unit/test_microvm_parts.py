"""The parts of the microVM back end that need no guest, and the command lines of hardware that tests lack."""

import os
from contextlib import closing
from itertools import cycle, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keyrun.execute.gpus import gpus_of_kind
from keyrun.model.errors import MachineError, UsageError
from keyrun.model.units import GIB, MIB
from keyrun.sandbox.protocol import Job, Workspace
from keyrun.sandbox.returns import BadOutput
from keyrun.sandbox.vm import passthrough, qemu
from keyrun.sandbox.vm.demand import MEMORY_S, Demand
from keyrun.sandbox.vm.emulation import Stretch
from keyrun.sandbox.vm.guest import wire
from keyrun.sandbox.vm.order import Order
from keyrun.sandbox.vm.receiving import Receiver
from keyrun.sandbox.vm.settings import read_vm_settings
from keyrun.sandbox.vm.template import Template, read_template

SMALL, LARGE = qemu.Shape(1, GIB), qemu.Shape(4, 8 * GIB)
EMULATED = qemu.Host("qemu", "linux/amd64", "tcg", 2_000_000)


def options(host=EMULATED, shape=SMALL):
    return set(pairwise(qemu.command(host, shape, qemu.Descriptors(3, 4, 5))))


def values(pairs, flag):
    return sorted(value for name, value in pairs if name == flag)


def test_kvm_changes_only_the_accelerator_the_processor_and_the_clock():
    with_kvm = options(EMULATED._replace(accelerator="kvm"))
    assert {name for name, _ in with_kvm ^ options() if name.startswith("-")} == {"-accel", "-cpu", "-append"}
    assert (values(with_kvm, "-accel"), values(with_kvm, "-cpu")) == (["kvm"], ["host,vmx=off,svm=off"])
    assert passthrough.host_access("kvm", SMALL)[0] == ["--dev-bind", "/dev/kvm", "/dev/kvm"]
    assert passthrough.host_access("tcg", SMALL) == ([], [])


def test_arm64_has_its_own_machine_and_console_and_the_same_devices():
    on_arm = options(qemu.Host("qemu", "linux/arm64", "kvm", 0))
    assert values(on_arm, "-machine")[0].startswith("virt,") and "console=ttyAMA0" in values(on_arm, "-append")[0]
    assert values(on_arm, "-device") == values(options(), "-device")


def test_a_microvm_has_a_network_card_only_if_asked_and_never_more_devices_than_fit():
    assert not values(options(), "-netdev") and "net" not in " ".join(values(options(), "-device"))
    devices = values(options(shape=SMALL._replace(has_network=True)), "-device")
    assert "virtio-net-device,netdev=net" in devices and sum(each.startswith("virtio-") for each in devices) <= 24


def test_whole_gpus_are_passed_to_a_full_vm_with_their_other_functions(tmp_path):
    listed = {"0000:41:00.0": ("0x10de", "0x030200", 7), "0000:41:00.1": ("0x10de", "0x040300", 7)}
    listed |= {"0000:42:00.0": ("0x8086", "0x020000", 8), "0000:81:00.0": ("0x10de", "0x030000", 9)}
    for address, (vendor, kind, group) in listed.items():
        (tmp_path / "bus/pci/drivers/vfio-pci" / address).mkdir(parents=True)
        (device := tmp_path / "bus/pci/devices" / address).mkdir(parents=True)
        (device / "vendor").write_text(vendor + "\n")
        (device / "class").write_text(kind + "\n")
        (device / "iommu_group").symlink_to(f"../../../kernel/iommu_groups/{group}")
    first, second = passthrough.free_gpus(str(tmp_path))
    assert (first, second) == (("0000:41:00.0", "0000:41:00.1"), ("0000:81:00.0",))
    full = options(shape=(shape := SMALL._replace(devices=first)))
    assert values(full, "-machine")[0].startswith("q35,")
    assert [each.split(",")[1] for each in values(full, "-device") if "vfio" in each] == [f"host={a}" for a in first]
    bound = values(pairwise(passthrough.host_access("kvm", shape, str(tmp_path))[0]), "--dev-bind")
    assert bound == ["/dev/kvm", "/dev/vfio/7", "/dev/vfio/vfio"]


def test_a_guest_with_gpus_checks_their_kind_and_shows_the_task_just_that_many(tmp_path):
    job = Job(["x"], {}, "", Workspace(str(tmp_path)), "root", None, (), False, 1, GIB, gpus=[5, 2], gpu_kind="L4, 1.0")
    order = Order(job, lambda _: 9).document(0, is_attached=False, terminal=None)
    assert [expected for _, expected in order["steps"]] == ["L4, 1.0\nL4, 1.0"]
    devices = [each.removeprefix("/dev/nvidia") for each in values(pairwise(order["argv"]), "--dev-bind")]
    assert devices == ["-uvm", "0", "1", "ctl"]


def test_only_gpus_of_the_kind_in_the_key_are_taken():
    present = {0: "L4, 1.0", 1: "H100, 1.0", 2: "L4, 1.0"}
    assert [gpus_of_kind(kind, present) for kind in ("L4, 1.0", "any")] == [[0, 2], [0, 1, 2]]
    with pytest.raises(MachineError, match=r"names the GPU L4, 2\.0"):
        gpus_of_kind("L4, 2.0", present)


def test_nesting_with_kvm_needs_the_hosts_switch(tmp_path):
    (switches := tmp_path / "module/kvm_amd/parameters").mkdir(parents=True)
    for switch, can in (("0\n", False), ("1\n", True)):
        (switches / "nested").write_text(switch)
        assert passthrough.can_nest(EMULATED._replace(accelerator="kvm"), str(tmp_path)) is can


def test_the_pool_follows_the_largest_recent_burst_and_then_shrinks():
    demand = Demand(SMALL, 1, 8, 100 * GIB)
    assert demand.wanted(0, 0) == {SMALL: 1}
    for at in (0, 100, 101, 102, 200):
        demand.note(LARGE, at)
    assert demand.wanted(200, 0) == {LARGE: 3}
    assert demand.wanted(MEMORY_S + 101.5, 0) == {LARGE: 1}
    assert demand.wanted(MEMORY_S + 300, 0) == {SMALL: 1}


def test_the_pool_keeps_within_its_count_and_its_memory_and_serves_every_shape_first():
    def wanted(most, memory, in_use=0):
        demand = Demand(SMALL, 0, most, memory)
        for shape in [SMALL] * 20 + [LARGE] * 2:
            demand.note(shape, 0)
        return demand.wanted(1, in_use)

    assert wanted(3, 100 * GIB) == {SMALL: 2, LARGE: 1}
    assert wanted(50, 12 * GIB) == {SMALL: 4, LARGE: 1}
    assert wanted(50, 12 * GIB, 10 * GIB) == {SMALL: 2}
    assert wanted(0, 100 * GIB) == {}


def test_emulation_excuses_computing_and_not_waiting_and_only_for_so_long():
    excused, states = [], cycle([True, False])
    stretch = Stretch(60, lambda: next(states), excused.append)
    assert not any(stretch.look() for _ in range(590)) and not stretch.was_needed
    assert sum(excused) == pytest.approx(59 / 2 * 0.95)
    ticks = sum(1 for _ in iter(stretch.look, True))
    assert ticks == pytest.approx(45 * 600 + 10, abs=2) and stretch.was_needed


NAMES = st.sampled_from([b"out", b"a", b"..", b".", b"", b"other", b"\0", b"n" * 300])
ENTRIES = st.tuples(
    st.sampled_from([wire.FOLDER, wire.FOLDER, wire.FILE, wire.LINK, wire.WAS_READ, wire.SPECIAL, b"?"]),
    st.sampled_from([b"out", b"out/a", b"out/a/a"]) | st.lists(NAMES, max_size=4).map(b"/".join),
    st.sampled_from([b"..", b"../..", b"../outside", b"", b"\0", b"x" * 200]),
    st.sampled_from([0, 0, 0, 1, -1]),
)


@given(entries=st.lists(ENTRIES, max_size=12))
def test_whatever_a_guest_sends_lands_below_what_was_asked_for_and_within_its_bound(tmp_path_factory, entries):
    (folder := tmp_path_factory.mktemp("sent")).joinpath("outside").mkdir()
    with closing(Receiver(str(folder / "files"))) as receiver:
        receiver.expect(["out"], ["out/a"], 300)
        for kind, path, data, error in entries:
            try:
                receiver.entry(wire.ENTRY_HEAD.pack(kind, max(0, len(data) + error)) + path)
                if kind in (wire.FILE, wire.LINK) and data:
                    receiver.data(data)
            except (wire.Violation, BadOutput):
                break
    assert sorted(os.listdir(folder)) == ["files", "outside"] and os.listdir(folder / "outside") == []
    assert set(os.listdir(folder / "files")) <= {"out"}
    assert sum(os.lstat(f"{at}/{name}").st_size for at, _, names in os.walk(folder) for name in names) <= 300


def test_a_guest_has_room_for_its_tasks_memory_and_little_more():
    for memory in (16 * MIB, GIB, 4 * GIB, 100 * GIB):
        assert memory * 1.02 + 128 * MIB < qemu.shape_for(1, memory).memory < memory * 1.05 + 512 * MIB


def test_a_template_is_read_as_windows_saves_it(tmp_path):
    (tmp_path / "f").touch()
    text = '\ufeffpackages = ["git", "curl=7.88.1-10+deb12u5", "git"]\r\n[files]\r\n"/etc/f" = "f"\r\n'
    (path := tmp_path / "t.toml").write_bytes(text.encode())
    expected = Template(packages=("curl=7.88.1-10+deb12u5", "git"), files=(("/etc/f", f"{tmp_path}/f"),))
    assert read_template(str(path)) == expected


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("pakages = []", "no setting 'pakages'"),
        ("packages = 'git'", "packages must be a list"),
        ("packages = ['git; reboot']", "cannot hold 'git; reboot'"),
        ("suite = '--help'", "suite cannot hold"),
        ("files = {'/a/../../b' = 't.toml'}", "files cannot hold"),
        ("files = {'/a' = 'absent'}", "no file or folder 'absent'"),
        ("start = ", "Invalid value"),
    ],
)
def test_a_wrong_template_is_named(tmp_path, text, said):
    (path := tmp_path / "t.toml").write_text(text)
    with pytest.raises(UsageError, match=said):
        read_template(str(path))


@pytest.mark.parametrize("setting", ["POOL=8:1", "POOL=4", "OVERCOMMIT=nan", "DISK=1MiB", "KEYS=ab", "ACCELERATOR=x"])
def test_a_wrong_setting_is_named(monkeypatch, setting):
    name, value = f"KEYRUN_VM_{setting}".split("=")
    monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=f'{name} cannot be "{value}"'):
        read_vm_settings()
