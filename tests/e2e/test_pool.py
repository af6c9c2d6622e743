"""The warm pool, with real guests."""

import os
import signal
import threading
from contextlib import ExitStack, closing

import psutil
import pytest

from keyrun.model.observer import Observer
from keyrun.sandbox.launcher import Launcher
from keyrun.sandbox.namespaces import Namespaces
from keyrun.sandbox.vm.images import Images
from keyrun.sandbox.vm.pool import Pool
from keyrun.sandbox.vm.settings import VmSettings
from keyrun.sandbox.vm.starter import Starter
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
        os.kill(*guests(), signal.SIGKILL)
        wait_until(lambda: not any(psutil.Process(each).status() != "zombie" for each in guests()))
        with pool.claim(pool.usual, None, cancel) as one, pool.claim(pool.usual, None, cancel) as other:
            assert one is not other and one.is_alive and other.is_alive
        wait_until(lambda: pool.waiting == 2)
    assert not guests()
