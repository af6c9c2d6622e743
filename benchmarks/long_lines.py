"""Reading the same bytes as long lines and as short ones. Exits 1 if a pattern backtracks on the long."""

import sys
import time

from keyrun.diagnose.conclude import conclude
from keyrun.diagnose.scan import Scanner
from keyrun.diagnose.sources import Sources

LOG_BYTES = 2**16
MAX_RATIO = 2


def seconds(unit, width):
    line = (unit * (width // len(unit)) + "!: error\n").encode()
    log = line * (LOG_BYTES // len(line))
    scanner = Scanner()
    started = time.process_time()
    scanner.feed(log)
    conclude(scanner, lambda: [log], {}, Sources([], "", lambda _: b""), False)
    return time.process_time() - started


ratios = {unit: seconds(unit, 4000) / seconds(unit, 100) for unit in ("a.", "a/", "a ", "a:", "~ ")}
for unit, ratio in ratios.items():
    print(f"{unit!r}: lines of 4,000 bytes take {ratio:.2f} times as long as lines of 100")
sys.exit(max(ratios.values()) > MAX_RATIO)
