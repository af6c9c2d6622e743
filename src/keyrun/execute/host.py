"""Readying this machine to run tasks."""

import os
import threading

from keyrun.model.observer import Observer
from keyrun.sandbox.inheritance import reset_rlimits, stop_ignoring_signals
from keyrun.sandbox.launcher import sandbox_owner
from keyrun.sandbox.namespaces import Namespaces
from keyrun.sandbox.probe import open_sandbox
from keyrun.store.store import Store
from keyrun.toolchains.install import Installer


def open_host(store: Store, observer: Observer, cancel: threading.Event) -> tuple[Installer, Namespaces]:
    os.umask(0o022)  # tasks must find the same modes whoever starts them
    stop_ignoring_signals()
    for flag in reset_rlimits():
        observer.warning(f"the hard limit of `ulimit {flag}` is lower than tasks should get, and may fail them")
    for folder in (store.scratch, store.layers.folder, store.caches):
        os.chmod(folder, 0o755)
    installer = Installer(store.settings.cache, sandbox_owner(), observer, cancel)
    mounted = (store.scratch, store.layers.folder, store.caches, installer.folder)
    return installer, open_sandbox(mounted, store.scratch, lambda: installer.helper("bubblewrap", "bwrap"))
