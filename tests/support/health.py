"""What a runner machine sends, for tests that play one."""

import secrets

from tests.support.insights import SLUG

MIB, GIB = 1 << 20, 1 << 30


def heartbeat(host="box", boot="boot", runners=(), installation="first", platform="linux", **use):
    usual = {"cores": 4, "load": 0.5, "memory_total": 16 * GIB, "memory_available": 12 * GIB, "swapped": 0}
    usual |= {"swap_total": 4 * GIB, "swap_used": 0, "disk_total": 500 * GIB, "disk_free": 200 * GIB}
    identity = {"host": host, "platform": platform, "boot": boot, "installation": installation}
    return identity | {"use": usual | use, "runners": list(runners)}


def job_report(**fields):
    usual = {"id": secrets.token_hex(8), "host": "box", "runner": "box-1", "repo": SLUG, "run": 1, "attempt": 1}
    usual |= {"job": "test", "seconds": 60, "peak_memory": GIB, "memory_cap": 8 * GIB, "oom_kills": 0}
    return usual | {"swapped": 0, "peak_load": 1.5} | fields
