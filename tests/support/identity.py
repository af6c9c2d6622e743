"""A stand-in for a hosted identity provider, on loopback.

It follows OpenID Connect Core 1.0 and Discovery 1.0 with PKCE (RFC 7636), and GitHub's documented web flow for OAuth
apps. Whoever is in `person` is signed in without being asked.
"""

import hashlib
import json
import secrets
import threading
import time
from base64 import b64encode, urlsafe_b64encode
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa

CLIENT, SECRET = "the-client", "the-secret"


def new_key():
    return rsa.generate_private_key(65537, 2048)


class Provider(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.key, self._codes = f"http://127.0.0.1:{self.server_port}", new_key(), {}
        self.sign_in_as({})

    def sign_in_as(self, person, *, in_token=None, key=None, algorithm="RS256"):
        """`person` is the user information. The rest spoils the ID token."""
        self.person, self._spoilt = person, (in_token or {}, key or self.key, algorithm)

    def answer(self, path, fields, authorization):
        if path == "/.well-known/openid-configuration":
            paths = {"authorization_endpoint": "authorize", "token_endpoint": "token", "jwks_uri": "keys"}
            paths["userinfo_endpoint"] = "userinfo"
            return 200, {"issuer": self.url, **{name: f"{self.url}/{end}" for name, end in paths.items()}}, {}
        if path == "/keys":
            return 200, {"keys": [jwt.algorithms.RSAAlgorithm.to_jwk(self.key.public_key(), True) | {"kid": "1"}]}, {}
        if path.endswith("/authorize"):
            assert (fields["client_id"], fields["code_challenge_method"]) == (CLIENT, "S256")
            self._codes[code := secrets.token_hex(8)] = fields
            back = urlencode({"code": code, "state": fields["state"], "iss": self.url})
            return 302, {}, {"location": f"{fields['redirect_uri']}?{back}"}
        if path.endswith("token"):
            return self._token(path, fields, authorization)
        if authorization != "Bearer access":
            return 401, {"message": "Bad credentials"}, {}
        if path in ("/userinfo", "/api/v3/user"):
            return 200, self.person, {}
        items, page = self.person.get(path.removeprefix("/api/v3/user/"), []), int(fields["page"])
        more = {"link": f'<{self.url}{path}?page={page + 1}>; rel="next"'} if items[100 * page :] else {}
        return 200, items[100 * page - 100 : 100 * page], more

    def _token(self, path, fields, authorization):
        is_github, asked = path == "/login/oauth/access_token", self._codes.pop(fields["code"], {})
        challenge = urlsafe_b64encode(hashlib.sha256(fields["code_verifier"].encode()).digest()).decode().rstrip("=")
        is_client = authorization == f"Basic {b64encode(f'{CLIENT}:{SECRET}'.encode()).decode()}"
        if is_github:
            is_client = (fields["client_id"], fields["client_secret"]) == (CLIENT, SECRET)
        if not (
            is_client
            and (asked.get("code_challenge"), asked.get("redirect_uri")) == (challenge, fields["redirect_uri"])
        ):
            return (200, {"error": "bad_verification_code"}, {}) if is_github else (400, {"error": "invalid_grant"}, {})
        token = {"access_token": "access", "token_type": "bearer", "expires_in": 60}
        if not is_github:
            changes, key, algorithm = self._spoilt
            claims = {"iss": self.url, "aud": CLIENT, "sub": self.person["sub"], "nonce": asked["nonce"]}
            claims |= {"iat": int(time.time()), "exp": int(time.time()) + 300} | changes
            token["id_token"] = jwt.encode(claims, None if algorithm == "none" else key, algorithm, {"kid": "1"})
        return 200, token, {}


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        target, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("content-length", 0)))
        fields = dict(parse_qsl(target.query or body.decode()))
        status, document, headers = self.server.answer(target.path, fields, self.headers.get("authorization"))
        self.send_response(status)
        for name, value in (headers | {"content-type": "application/json"}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    do_GET = do_POST = respond

    def log_message(self, *_):
        pass


@contextmanager
def identity_provider():
    with Provider() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.shutdown()
