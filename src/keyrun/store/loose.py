"""Generated inputs, as loose git objects."""

import os
import zlib

from keyrun.plan.inputs import blob_id, blob_object
from keyrun.store.folders import write_atomically


def write_git_blob(objects: str, text: str, id_length: int) -> None:
    git_id = blob_id(text, id_length)
    path = f"{objects}/{git_id[:2]}/{git_id[2:]}"
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        write_atomically(path, zlib.compress(blob_object(text), 1))
