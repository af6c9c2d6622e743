"""This machine's signing key. No task can see it."""

import os
from contextlib import suppress

from keyrun.model.observer import Observer
from keyrun.signing.dsse import Signer
from keyrun.store.folders import write_atomically
from keyrun.store.locks import FileLock
from keyrun.store.store import Store

_SEED_SIZE = 32


def local_signer(store: Store, observer: Observer) -> Signer:
    signer = signer_at(os.path.join(store.settings.home, "signing.key"), observer)
    store.results.trust(signer.key_id, signer.public_key)
    return signer


def signer_at(path: str, observer: Observer) -> Signer:
    with FileLock.take(path + ".lock"):
        seed = None
        with suppress(FileNotFoundError), open(path, "rb") as stream:
            seed = stream.read()
        if seed is None or len(seed) != _SEED_SIZE:
            if seed is not None:
                observer.warning(f"{path} was damaged; results are signed with a new key from now on")
            seed = os.urandom(_SEED_SIZE)
            write_atomically(path, seed, 0o600)
    return Signer(seed)
