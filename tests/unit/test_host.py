"""Hosts that the tests cannot run on: what keyrun would say there, and which cgroups it would pick."""

import pytest

from keyrun.sandbox.causes import Host, explain_failure
from keyrun.sandbox.cgroups import Cgroups, candidates


@pytest.mark.parametrize(
    ("host", "cause", "fix"),
    [
        (Host("6.8.0-generic", apparmor_restricts=True), "AppArmor", "apparmor_parser -r"),
        (Host("6.8.0-generic", in_container=True, apparmor_restricts=True), "container", "seccomp=unconfined"),
        (Host("4.4.0-19041-Microsoft"), "WSL1", "wsl --set-version"),
        (Host("5.15.1-microsoft-standard-WSL2"), "WSL2", "wsl --update"),
        (Host("5.10.0", namespaces_off_by="kernel.unprivileged_userns_clone"), "turned off", "userns_clone=1"),
        (Host("6.1.0"), "cannot make its namespaces", "user namespaces"),
    ],
)
def test_each_cause_has_its_fix(host, cause, fix):
    error = explain_failure("bwrap: denied", "/usr/bin/bwrap", host)
    assert (cause in error.message, "bwrap: denied" in error.message, fix in error.hint) == (True, True, True)


def test_under_cgroup_v2_tasks_go_beside_our_own_group_if_it_has_the_controllers(tmp_path):
    (tmp_path / "app.slice/terminal.scope").mkdir(parents=True)
    (tmp_path / "membership").write_text("0::/app.slice/terminal.scope\n")
    parent = str(tmp_path / "app.slice")
    for controllers, expected in (("cpu pids", []), ("memory pids", [Cgroups(2, parent, parent)])):
        (tmp_path / "app.slice/cgroup.subtree_control").write_text(controllers)
        assert candidates(str(tmp_path), str(tmp_path / "membership")) == expected
