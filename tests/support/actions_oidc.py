"""A stand-in for GitHub Actions' OIDC provider, from GitHub's reference of its claims and of its request variables."""

import json
import time
import uuid
from urllib.parse import parse_qs, urlsplit

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.registries import Site


class Provider(Site):
    def __init__(self):
        super().__init__()
        self.key = rsa.generate_private_key(65537, 2048)
        public = jwt.algorithms.RSAAlgorithm.to_jwk(self.key.public_key(), as_dict=True) | {"kid": "one", "use": "sig"}
        self.files["/.well-known/openid-configuration"] = json.dumps({"jwks_uri": f"{self.url}/keys"}).encode()
        self.files["/keys"] = json.dumps({"keys": [public]}).encode()
        self._jobs = {}

    def token(self, audience, repository, event, ref, *, key=None, workflow="ci.yml", **changes):
        claims = {"iss": self.url, "aud": audience, "jti": str(uuid.uuid4()), "exp": time.time() + 300}
        claims |= {"repository": repository, "repository_id": "74", "event_name": event, "ref": ref, "actor": "alice"}
        claims |= {"workflow": "CI", "workflow_ref": f"{repository}/.github/workflows/{workflow}@{ref}", "run_id": "9"}
        return jwt.encode(claims | changes, key or self.key, "RS256", {"kid": "one"})

    def job(self, *about, **claims):
        """The variables of a job that has `id-token: write`."""
        self._jobs[secret := uuid.uuid4().hex] = about, claims
        return {
            "ACTIONS_ID_TOKEN_REQUEST_URL": f"{self.url}/job?api-version=2.0",
            "ACTIONS_ID_TOKEN_REQUEST_TOKEN": secret,
        }

    def respond(self, path, headers):
        if path != "/job":
            return super().respond(path, headers)
        (audience,), (about, claims) = (
            parse_qs(urlsplit(self.targets[-1]).query)["audience"],
            self._jobs[headers["Authorization"].split()[1]],
        )
        return 200, {}, json.dumps({"value": self.token(audience, *about, **claims)}).encode()
