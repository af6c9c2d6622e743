"""`keyrun gc`: brings the store under its size bound now."""

from keyrun.local.session import Session
from keyrun.store.eviction import Eviction, evict


def collect_garbage(session: Session, max_size: int | None) -> Eviction:
    store = session.store
    return evict(store, store.settings.store_size if max_size is None else max_size, keep_own=False)
