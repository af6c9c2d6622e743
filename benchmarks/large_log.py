"""Time and memory for a failing task with a large log and its error in the middle, beside `cat` to a file."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KEYRUN = str(Path(sys.executable).with_name("keyrun"))


def measure(command, **options):
    started = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, **options)
    return os.wait4(process.pid, 0)[2].ru_maxrss / 1024, time.monotonic() - started


for mib in (64, 256, 1023):
    half = f"head -c {mib // 2}M < <(yes 'step 12345 went well, as the one before it did')"
    script = f"{half}; printf '\\nFATAL: no widget\\n'; {half}; exit 1"
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder, "env": os.environ | {"KEYRUN_HOME": f"{folder}/home"}}
        subprocess.run(["git", "init", "-q"], check=True, **options)
        Path(folder, ".keyrun").mkdir()
        Path(folder, ".keyrun/ci.star").write_text(
            f"task(name='t', run={json.dumps(script)})\ntask(name='warm', run='true')"
        )
        measure([KEYRUN, "run", "warm"], **options)
        memory, seconds = measure([KEYRUN, "run", "t"], **options)
        found = json.loads(subprocess.check_output([KEYRUN, "failures", "--json"], **options))
        assert found["failures"][0]["first_error"]["message"] == "FATAL: no widget"
        plain = measure(["bash", "-c", f"({script}) | cat >plain"], **options)[1]
        print(f"{mib:5} MiB  {seconds:5.1f} s  {seconds / plain:4.1f} times cat  {memory:4.0f} MiB at most")
