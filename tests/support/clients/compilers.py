"""sccache and ccache, in front of gcc."""

import json

from tests.support.clients.base import Client
from tests.support.clients.install import program

SCCACHE = """"$0" "$@"
status=$?
"$0" --show-stats --stats-format=json >stats.json
"$0" --stop-server
exit $status
"""


class _Compiler(Client):
    product = "salt.o"

    def files(self):
        return {"salt.c": f'const char salt[] = "{self.salt}";\n'}

    def compilation(self):
        return [program("gcc"), "-c", "salt.c", "-o", self.product]


class Sccache(_Compiler):
    def variables(self, temporary):
        return {"SCCACHE_DIR": self.home / "sccache", "SCCACHE_SERVER_UDS": temporary / "sccache"}

    def command(self):
        return ["sh", "-c", SCCACHE, program("sccache"), *self.compilation()]

    def is_restored(self, output):
        return bool(json.loads((self.project / "stats.json").read_text())["stats"]["cache_hits"]["counts"])


class Ccache(_Compiler):
    def variables(self, temporary):
        return {"CCACHE_DIR": self.home / "ccache", "CCACHE_STATSLOG": self.project / "stats"}

    def command(self):
        return [program("ccache"), *self.compilation()]

    def is_restored(self, output):
        return not {"direct_cache_hit", "preprocessed_cache_hit"}.isdisjoint(
            (self.project / "stats").read_text().split()
        )
