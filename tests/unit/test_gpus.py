"""Handing out GPUs. They are only numbers here, so none is needed."""

import threading
from contextlib import ExitStack

import pytest

from keyrun.execute.gpus import take_gpus
from keyrun.model.errors import Canceled, MachineError


def test_each_gpu_goes_to_one_task_at_a_time_and_a_waiting_task_holds_none(tmp_path):
    canceled = threading.Event()
    canceled.set()

    def take(count, cleanup):
        return take_gpus(count, [0, 1, 2], str(tmp_path), canceled, cleanup)

    with ExitStack() as first, ExitStack() as second, ExitStack() as third:
        assert take(2, first) == [0, 1]
        with pytest.raises(Canceled):
            take(2, second)
        assert take(1, third) == [2]
        first.close()
        assert take(2, second) == [0, 1]
        with pytest.raises(MachineError, match="needs gpus = 4, and this machine has 3"):
            take(4, first)
