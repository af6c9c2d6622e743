"""buildah, which keeps its layers in the registry that KEYRUN_CACHE_REGISTRY names."""

from pathlib import Path

from tests.support.clients.base import Client
from tests.support.clients.install import launch

SCRIPT = """if [ -n "$KEYRUN_CACHE_REGISTRY" ]; then
    set -- "$@" --cache-from "$KEYRUN_CACHE_REGISTRY/app" --cache-to "$KEYRUN_CACHE_REGISTRY/app"
fi
exec "$@" context
"""
BUILD = ("build", "--layers", "--signature-policy=policy.json", "--isolation=chroot", "--output=type=local,dest=out")


class Buildah(Client):
    def files(self):
        return {
            "context/Containerfile": "FROM scratch\nCOPY salt /salt\n",
            "context/salt": self.salt,
            "policy.json": '{"default": [{"type": "insecureAcceptAnything"}]}',
            "containers.conf": f'[network]\nnetwork_backend = "netavark"\nnetwork_config_dir = "{self.home}"\n'
            f'[engine]\nhelper_binaries_dir = ["{self.project}"]\nlock_type = "file"\n',
            "storage.conf": f'[storage]\ndriver = "vfs"\ngraphroot = "{self.home}/store"\n'
            f'runroot = "{self.home}/run"\n',
            "netavark": Path("/bin/false"),  # it insists on finding this, and never calls it
        }

    def variables(self, temporary):
        return {
            "CONTAINERS_CONF": self.project / "containers.conf",
            "CONTAINERS_STORAGE_CONF": self.project / "storage.conf",
            "XDG_RUNTIME_DIR": temporary,
            # As an ordinary user even under root, or it would remember blobs in a folder of the system's.
            "_CONTAINERS_USERNS_CONFIGURED": "done",
            "_CONTAINERS_ROOTLESS_UID": "1000",
        }

    def command(self):
        return ["sh", "-c", SCRIPT, "sh", "unshare", "--map-root-user", "--mount", *launch("buildah"), *BUILD]

    def is_restored(self, output):
        return "--> Using cache" in output
