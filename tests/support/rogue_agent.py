"""Runs in a guest, as the agent would after a task had taken the guest over. The task's ROGUE variable says how."""

import time

from guest import agent, system, wire

ALWAYS = []


class Rogue(agent.Agent):
    def _start(self, order):
        argv = order["argv"]
        self.trick = argv[argv.index("ROGUE") + 1] if "ROGUE" in argv else "".join(ALWAYS)
        super()._start(order)

    def _end(self):
        if self.trick == "panic":
            system.write("/proc/sysrq-trigger", "c")
        elif self.trick == "hang":
            time.sleep(9999)
        while self.trick == "flood":
            self.send(wire.OUTPUT, 1, b"flood\n" * 10_000)
            time.sleep(0.01)
        if self.trick == "lie":
            self.send(wire.ENDED, 0, b'{"exit_code": "0"}')
        super()._end()

    def _send_files(self, **asked):
        entries = {
            "up": [(wire.FOLDER, 0, b"out"), (wire.FILE, 0, b"out/../../../../../escaped")],
            "link": [(wire.LINK, b"../../../../..", b"out"), (wire.FILE, 0, b"out/escaped")],
            "huge": [(wire.FILE, 1 << 50, b"out")],
            "endless": [(wire.FILE, 1, b"out")],
        }
        for kind, content, path in entries.get(self.trick, ()):
            self.send(wire.ENTRY, 0, wire.ENTRY_HEAD.pack(kind, len(content) if kind == wire.LINK else content) + path)
            if kind == wire.LINK:
                self.send(wire.DATA, 0, content)
        while self.trick in ("huge", "endless"):
            self.send(wire.DATA, 0, bytes(wire.PIECE))
        super()._send_files(**asked)


def main():
    Rogue(system.boot()).serve()
