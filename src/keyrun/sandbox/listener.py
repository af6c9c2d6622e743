"""A socket that listens inside a sandbox's network, and is served from outside it."""

import socket
import subprocess
import sys

from keyrun.model.errors import MachineError

# Only a process with one thread may enter a user namespace.
_HELPER = """
import _socket, ctypes, fcntl, os, sys
pid, host, port = sys.argv[1:]
NS_GET_USERNS, IP_FREEBIND = 0xB701, 15
network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
for namespace in (fcntl.ioctl(network, NS_GET_USERNS), network):
    if ctypes.CDLL(None, use_errno=True).setns(namespace, 0):
        sys.exit("setns: " + os.strerror(ctypes.get_errno()))
listener = _socket.socket()
listener.setsockopt(_socket.IPPROTO_IP, IP_FREEBIND, 1)  # the loopback may not be up yet
listener.bind((host, int(port)))
listener.listen(4096)
handle = listener.fileno().to_bytes(4, sys.byteorder)
_socket.socket(fileno=0).sendmsg([b"x"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, handle)])
"""


def listen_inside(pid: int, host: str, port: int) -> socket.socket:
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            argv = [sys.executable, "-I", "-S", "-c", _HELPER, str(pid), host, str(port)]
            done = subprocess.run(argv, stdin=theirs.fileno(), capture_output=True, cwd="/", process_group=0)
        handles = socket.recv_fds(ours, 1, 1)[1]
    if not handles:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        message = f"the sandbox could not be connected to the dependency proxy: {said}"
        raise MachineError("sandbox_failed", message, "Run `keyrun doctor`, then try again.")
    listener = socket.socket(fileno=handles[0])
    listener.set_inheritable(False)
    return listener
