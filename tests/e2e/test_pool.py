"""The warm pool and QEMU's command line, with the real QEMU."""

import os
import re
import socket
import stat
import subprocess
import threading
from contextlib import ExitStack, closing
from types import SimpleNamespace

import psutil
import pytest

from keyrun.model.observer import Observer
from keyrun.sandbox.launcher import Launcher
from keyrun.sandbox.namespaces import Namespaces
from keyrun.sandbox.vm import qemu
from keyrun.sandbox.vm.images import Images
from keyrun.sandbox.vm.monitor import Monitor
from keyrun.sandbox.vm.pool import Pool
from keyrun.sandbox.vm.settings import VmSettings
from keyrun.sandbox.vm.starter import Starter
from keyrun.toolchains.host import host_platform
from tests.support import microvm
from tests.support.prepare import CACHE
from tests.support.repo import wait_until

pytestmark = pytest.mark.microvm


def test_a_claim_takes_a_waiting_guest_and_destroys_it_and_the_pool_grows_with_demand(programs, tmp_path):
    def guests():
        return set(microvm.guests_of(psutil.Process()))

    settings, cancel = VmSettings(accelerator="tcg", pool=(1, 2), overcommit=100), threading.Event()
    launcher = Launcher([os.path.dirname(os.path.dirname(programs["bwrap"]))])
    with ExitStack() as cleanup:
        sandbox = cleanup.enter_context(closing(Namespaces(launcher, programs["bwrap"], None, bool)))
        starter = Starter(sandbox, settings, str(CACHE / "keyrun"), Observer())
        pool = cleanup.enter_context(closing(Pool(starter, settings, Observer())))
        pool.use(Images(str(tmp_path), [microvm.key()]).open(str(microvm.image())))
        wait_until(lambda: pool.waiting == 1)
        (first,) = guests()
        with pool.claim(pool.usual, None, cancel):
            assert first in guests()
        assert first not in guests()

        wait_until(lambda: pool.waiting == 1)
        (doomed,) = map(psutil.Process, guests())
        bubblewrap = doomed.parent()
        doomed.kill()
        wait_until(lambda: not bubblewrap.is_running() or bubblewrap.status() == "zombie")
        with pool.claim(pool.usual, None, cancel) as one, pool.claim(pool.usual, None, cancel) as other:
            assert one is not other and one.is_alive and other.is_alive
        wait_until(lambda: pool.waiting == 2)
    assert not guests()


def test_a_snapshot_is_restored_and_qemu_is_never_handed_it_as_a_file(programs, tmp_path, monkeypatch):
    """Its newest releases refuse one."""
    warnings, handed, command = [], [], qemu.command

    def watched(host, shape, fds):
        handed.extend([stat.S_ISSOCK(os.fstat(fds.snapshot).st_mode)] if fds.snapshot else [])
        return command(host, shape, fds)

    monkeypatch.setattr(qemu, "command", watched)
    launcher = Launcher([os.path.dirname(os.path.dirname(programs["bwrap"]))])
    with closing(Namespaces(launcher, programs["bwrap"], None, bool)) as sandbox:
        settings, observer = VmSettings(accelerator="tcg"), SimpleNamespace(warning=warnings.append)
        starter = Starter(sandbox, settings, str(CACHE / "keyrun"), observer)
        image = Images(str(tmp_path), [microvm.key()]).open(str(microvm.image()))
        starter.start(image, qemu.shape_for(1, 4 << 30), threading.Event()).destroy()
    assert (handed, warnings) == ([True], [])


def test_qemu_has_a_place_for_each_function_of_eight_gpus():
    """A test device stands where each would be passed through."""
    shape = qemu.Shape(1, 256 << 20, has_network=True, devices=tuple(f"0000:{n // 4:02}:00.{n % 4}" for n in range(32)))
    host, (monitor, ours), (port, other) = (
        qemu.Host(qemu.PROGRAMS[host_platform()], host_platform(), "tcg", 1),
        socket.socketpair(),
        socket.socketpair(),
    )
    with monitor, ours, port, other, open(microvm.image() / "root", "rb") as root:
        fds = qemu.Descriptors(monitor.fileno(), port.fileno(), root.fileno())
        places = {qemu.KERNEL: microvm.image() / "kernel", qemu.INITRAMFS: microvm.image() / "initramfs"}
        command = [
            places.get(word, re.sub(r"vfio-pci,host=[^,]*", "pci-testdev", word))
            for word in qemu.command(host, shape, fds)
        ]
        with subprocess.Popen([*command, "-S"], pass_fds=fds[:3], stdin=subprocess.DEVNULL) as process:
            monitor.close()
            try:
                with closing(Monitor(ours, 60)) as asked:
                    asked.call("qmp_capabilities")
                    assert sum("pci_bridge" in each for each in asked.call("query-pci")[0]["devices"]) == 32
            finally:
                process.kill()
