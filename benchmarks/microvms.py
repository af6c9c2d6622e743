"""Times a claim from the warm pool beside a cold boot and the namespace sandbox, for docs/performance.md.

    keyrun vm build && .venv/bin/python benchmarks/microvms.py [--rounds N]

It fails if a warm claim takes over a quarter of a cold boot, or grows by a quarter with the size of the tree.
"""

import argparse
import os
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import partial

from keyrun.execute.sandboxes import Sandboxes
from keyrun.model.environment import Environment, Root, packages_digest
from keyrun.model.observer import Observer
from keyrun.model.units import GIB
from keyrun.sandbox.launcher import sandbox_owner
from keyrun.sandbox.options import make_owned
from keyrun.sandbox.protocol import Job, Workspace
from keyrun.sandbox.vm.microvms import MicroVms
from keyrun.sandbox.vm.pool import Pool
from keyrun.sandbox.vm.settings import read_vm_settings
from keyrun.sandbox.vm.starter import Starter
from keyrun.store.folders import remove_tree
from keyrun.store.settings import read_settings
from keyrun.store.store import Store
from keyrun.toolchains import builtin, roots
from keyrun.toolchains.host import host_platform
from keyrun.toolchains.lock import ROOT

TREES = (1_000, 10_000, 100_000)
SCRIPT = "printf a; read -r line < src/7/7; printf $line"


class Cold(Starter):
    start = Starter.boot


def write_tree(count, folder):
    for number in range(count):
        os.makedirs(parent := f"{folder}/src/{number // 100}", exist_ok=True)
        with open(f"{parent}/{number % 100}", "w") as stream:
            stream.write(f"b\n{number:2000}")
    roots.hand_over(folder, sandbox_owner())


def timed(sandbox, store, installed, layer):
    """From the call to the command's first word, and from that to its having read an input."""
    workspace, heard = Workspace(make_owned(f"{store.scratch}/job"), [layer]), {}
    make_owned(workspace.files)
    job = Job(("bash", "-c", SCRIPT), installed.env, "", workspace, installed.root, None, (), False, 600, 4 * GIB)
    began = time.monotonic()
    sandbox.run(job, lambda data: heard.update(dict.fromkeys(data.decode(), time.monotonic())), threading.Event())
    remove_tree(workspace.folder)
    return heard["a"] - began, heard["b"] - heard["a"]


def percentiles(times):
    cuts = statistics.quantiles(times, n=100, method="inclusive")
    return f"{cuts[49] * 1000:,.0f} ms | {cuts[98] * 1000:,.0f} ms"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=100, help="A cold boot is in every fifth.")
    rounds, settings, vm, quiet = parser.parse_args().rounds, read_settings(), read_vm_settings(), Observer()
    with ExitStack() as cleanup:
        own = cleanup.enter_context(
            closing(Sandboxes(cleanup.enter_context(Store(settings)), quiet, threading.Event()))
        )
        image = own.pool.image
        store = cleanup.enter_context(
            Store(settings._replace(home=cleanup.enter_context(tempfile.TemporaryDirectory())))
        )
        host = cleanup.enter_context(closing(Sandboxes(store, quiet, threading.Event())))
        packages = builtin.pinned(ROOT, host_platform())
        root = Root("base", packages_digest(packages), packages)
        installed = host.installer.install(Environment(host_platform(), root, (), ()))
        layers = {count: store.layers.ensure(f"tree{count}", partial(write_tree, count)) for count in TREES}

        pools, sandboxes = {}, {"Namespaces": host.namespaces}
        for name, kind, size in (("Cold boot", Cold, 0), ("From a snapshot", Starter, 0), ("Warm pool", Starter, 1)):
            starter = kind(host.namespaces, vm, settings.cache, quiet)
            pools[name] = cleanup.enter_context(closing(Pool(starter, vm._replace(pool=(size, size)), quiet)))
            pools[name].use(image)
            sandboxes[name] = MicroVms(pools[name], host.disks)
        cases = [(name, TREES[1]) for name in sandboxes if name != "Warm pool"] + [("Warm pool", n) for n in TREES]
        times = defaultdict(list)
        for turn in range(-1, rounds):  # the first makes the images and the snapshot
            for name, count in cases:
                while not pools["Warm pool"].waiting:
                    time.sleep(0.01)
                if name != "Cold boot" or turn % 5 == 0:
                    measured = timed(sandboxes[name], store, installed, layers[count])
                    times[name, count] += [measured] * (turn >= 0)
        print(f"Accelerator: {starter.host(image, threading.Event()).accelerator}\n")

    print("| | Input files | Claim to command, p50 | p99 | Inputs readable, p50 | p99 |\n|---|---|---|---|---|---|")
    for (name, count), measured in sorted(times.items(), key=lambda each: cases.index(each[0])):
        print(f"| {name} | {count:,} | {' | '.join(map(percentiles, zip(*measured, strict=True)))} |")
    median = {case: statistics.median(map(sum, measured)) for case, measured in times.items()}
    of_cold = median["Warm pool", TREES[1]] / median["Cold boot", TREES[1]]
    growth = median["Warm pool", TREES[-1]] / median["Warm pool", TREES[0]]
    print(
        f"\nA warm claim takes {of_cold:.0%} of a cold boot, and {growth:.2f} times as long with 100 times the files."
    )
    return of_cold > 0.25 or growth > 1.25


if __name__ == "__main__":
    sys.exit(main())
