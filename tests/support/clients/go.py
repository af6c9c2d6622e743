"""The go command, whose remote cache is the program that GOCACHEPROG names."""

import re

from tests.support.clients.base import Client
from tests.support.clients.install import program


class Go(Client):
    on_path = ("go",)
    product = "salt.a"

    def files(self):
        # Not a main package, and no imports: either would compile the runtime.
        return {
            "go.mod": "module example.test/salt\n\ngo 1.24\n",
            "salt.go": f'package salt\n\nvar Salt = "{self.salt}"\n',
        }

    def variables(self, temporary):
        (telemetry := self.home / ".config/go/telemetry").mkdir(parents=True)
        (telemetry / "mode").write_text("off")  # no variable does this
        offline = {"GOTOOLCHAIN": "local", "GOPROXY": "off", "GOSUMDB": "off", "CGO_ENABLED": "0"}
        return offline | {"GOCACHE": self.home / "go-build"}

    def command(self):
        return [program("go"), "build", "-x", "-buildvcs=false", "-o", self.product, "."]

    def is_restored(self, output):
        return not re.search(r"/compile\W* -o ", output)
