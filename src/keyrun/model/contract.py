"""The sandbox contract: what every task finds, on every machine.

A change to anything that a task can observe needs a new VERSION, which is part of every key.
"""

VERSION = 1

WORKSPACE = "/workspace"
TOOLCHAIN = "/opt/toolchain"
HOME = "/tmp/home"
OWN_FILES = "/tmp/.keyrun"
"""Holds caches and the proxy's certificate, for the tasks that have them."""
USER = "task"
UID = 1000
HOSTNAME = "task"
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
SHELL = ("bash", "-euo", "pipefail", "-c")
MAX_PROCESSES = 4096
OPEN_FILES = 4096
"""The kernel's default hard limit, so every host can give it."""
STACK_SIZE = 8 << 20

FILE_TIME = 946_684_800
"""2000-01-01: zip refuses times before 1980."""

ENV = {"CI": "true", "HOME": HOME, "LANG": "C.UTF-8", "LOGNAME": USER, "TMPDIR": "/tmp", "TZ": "UTC", "USER": USER}

MOUNT_POINTS = ("/dev", "/proc", "/tmp", WORKSPACE, TOOLCHAIN)

ETC_FILES = {
    "/etc/passwd": f"{USER}:x:{UID}:{UID}::{HOME}:/bin/bash\n"
    "root:x:0:0::/root:/bin/bash\nnobody:x:65534:65534::/:/bin/false\n",
    "/etc/group": f"{USER}:x:{UID}:\nroot:x:0:\nnogroup:x:65534:\n",
    "/etc/hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n",
    "/etc/hostname": f"{HOSTNAME}\n",
    "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    "/etc/resolv.conf": "",
}
