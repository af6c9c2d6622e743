"""Installs every client, the slow ones too, and prints their versions."""

import json

from tests.support import prepare
from tests.support.clients.install import download_slow, versions

prepare.main()
download_slow()
print(json.dumps(versions(), indent=2))
