"""The workers' protocol spoken by hand, to send what the real worker never would."""

import os
import time

from keyrun.model.ids import canonical_json, digest_of
from keyrun.model.results import Execution
from keyrun.model.trust import Origin
from keyrun.remote.frames import framed
from keyrun.signing.dsse import Signer
from keyrun.signing.statement import statement
from tests.support.repo import wait_until


class HandWorker:
    def __init__(self, site, tier, repository, **machine):
        self.site, self.signer = site, Signer(os.urandom(32))
        made = site.api("POST", "/tokens", body={"role": "worker", "tier": tier, "repositories": [repository]})
        self.token, self.token_id = made["token"], made["id"]
        about = {"name": "hand", "platform": "linux/amd64", "host": "h", "cpus": 1, "memory": 4 << 30, "gpus": 0}
        keys = {"keys": {tier: self.signer.public_key.hex()}, "instance": "1"}
        self.id = self.post("/workers", **about | machine | keys)["worker"]

    def post(self, path, status=200, **body):
        return self.site.api("POST", path, self.token, status, body or None)

    def beat(self, image=None, bad_images=(), nests=False, problem=None):
        """Returns the images that it is told to use."""
        vm = {"image": image, "accelerator": "kvm", "nests": nests, "problem": problem}
        return self.post(f"/workers/{self.id}/heartbeat", leases=[], vm=vm, bad_images=bad_images)["images"]

    def try_claim(self):
        return self.post(f"/workers/{self.id}/claim", instance="1")["assignment"]

    def claim(self):
        return wait_until(self.try_claim, pause_s=0.1)

    def upload(self, assignment, *contents):
        body = b"".join(framed((digest_of(data), len(data), [data]) for data in contents))
        response = self.site.request("PUT", f"/leases/{assignment['lease']}/upload", self.token, content=body)
        assert response.status_code == 200, response.text

    def finish(self, assignment, files=(), *, status=200, signer=None, origin=None, seconds=1, **changes):
        """Reports a pass whose outputs list these files."""
        path = f"/leases/{assignment['lease']}"
        self.post(f"{path}/start")
        environment = self.site.request(
            "POST", f"{path}/blobs", self.token, json={"digests": [assignment["spec"]["environment"]]}
        )
        sent = [
            assignment["manifest"].encode(),
            environment.content.partition(b"\n")[2],
            b"log",
            canonical_json(list(files)),
        ]
        key, environment, log, outputs = map(digest_of, sent)
        execution = Execution(
            f"x-{os.urandom(8).hex()}", key, "passed", None, None, 0, 1, time.time(), 1.0, 0.5, 0, {},
            environment, log, outputs, None
        )._replace(**changes)  # fmt: skip
        envelope = (signer or self.signer).sign(statement(execution, origin or Origin(**assignment["origin"])))
        self.upload(assignment, *sent, envelope)
        self.last = {"execution": execution._replace(envelope=digest_of(envelope))._asdict(), "seconds": seconds}
        return self.post(f"{path}/result", status, **self.last)
