"""Asking an OpenID Connect provider, or GitHub, who a person is: the authorization code flow, with PKCE."""

import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import httpx2
import jwt
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.httpx_client import OAuth2Client

from keyrun.auth.people import Identity
from keyrun.auth.provider_settings import Provider
from keyrun.egress.settings.trust import upstream_context
from keyrun.model.errors import MachineError, UsageError

_SCOPES = {"oidc": "openid profile email", "github": "read:org user:email"}
_GITEA_SCOPES = "openid profile groups"
_KEY_TYPES = {"EdDSA": "OKP"} | {
    f"{family}{bits}": kind for family, kind in (("RS", "RSA"), ("PS", "RSA"), ("ES", "EC")) for bits in (256, 384, 512)
}
_CLOCKS_DIFFER_S = 60
_MAX_PAGES = 20


class Attempt(NamedTuple):
    """What the browser keeps, sealed, until it comes back."""

    redirect_uri: str
    state: str
    nonce: str
    verifier: str


def begin(provider: Provider, redirect_uri: str) -> tuple[str, Attempt]:
    """Returns where to send the browser."""
    attempt = Attempt(redirect_uri, *(secrets.token_urlsafe(48) for _ in range(3)))
    with _client(provider, attempt) as client:
        endpoint = _endpoints(client, provider)["authorization_endpoint"]
        url, _ = client.create_authorization_url(endpoint, attempt.state, attempt.verifier, nonce=attempt.nonce)
    return url, attempt


def finish(provider: Provider, attempt: Attempt, code: str, issuer: str, api_url: str) -> Identity:
    """`issuer` is the callback's, if any (RFC 9207). `api_url` is for GitHub. The provider's tokens are not kept."""
    with _client(provider, attempt) as client:
        endpoints = _endpoints(client, provider)
        is_named = issuer or endpoints.get("authorization_response_iss_parameter_supported")
        if is_named and issuer != endpoints.get("issuer", issuer):
            raise AuthlibBaseError("invalid_issuer", "the answer came from another provider")
        if "client_secret_basic" not in endpoints.get("token_endpoint_auth_methods_supported", ["client_secret_basic"]):
            client.token_endpoint_auth_method = "client_secret_post"
        token = client.fetch_token(endpoints["token_endpoint"], code=code, code_verifier=attempt.verifier)
        if provider.kind == "github":
            return _on_github(client, api_url)
        claims = _verified(client, provider, endpoints, token["id_token"], attempt.nonce)
        if "userinfo_endpoint" in endpoints:
            more = client.get(endpoints["userinfo_endpoint"]).raise_for_status().json()
            if more["sub"] != claims["sub"]:
                raise jwt.InvalidTokenError("its user information is about somebody else")
            # An address and the word that it is verified must come from one place.
            if more.get("email") != claims.get("email"):
                (more if "email" in claims else claims).pop("email_verified", None)
            claims = more | claims
        return _from_claims(provider, claims)


def read_secret(provider: Provider) -> str:
    try:
        with open(provider.client_secret_file, encoding="utf-8-sig") as stream:
            return stream.read().strip()
    except (OSError, UnicodeDecodeError) as error:
        message = f"cannot read the client secret in {provider.client_secret_file}: {error}"
        raise UsageError("bad_config", message, "Put the provider's client secret there, as UTF-8 text.") from None


@contextmanager
def _client(provider: Provider, attempt: Attempt) -> Iterator[OAuth2Client]:
    scope = " ".join(provider.scopes) if provider.scopes else _SCOPES.get(provider.kind, _GITEA_SCOPES)
    client = OAuth2Client(
        provider.client_id, read_secret(provider), scope=scope, redirect_uri=attempt.redirect_uri,
        code_challenge_method="S256", verify=upstream_context(), timeout=20, headers={"user-agent": "keyrun"},
        leeway=0,  # or a token that lasts a minute counts as expired at once
    )  # fmt: skip
    hint = "Try again. If it lasts, the server's operator should check [sign_in] in keyrun.toml."
    try:
        with closing(client):
            yield client
    except jwt.PyJWTError as error:
        raise UsageError("sign_in_failed", f"the ID token of {provider.url} is not valid: {error}", hint) from None
    except AuthlibBaseError as error:
        raise UsageError("sign_in_failed", f"{provider.url} refused the sign-in: {str(error)[:200]}", hint) from None
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise MachineError("provider_failed", f"{provider.url} failed: {str(error)[:200]}", hint) from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise MachineError("provider_failed", f"{provider.url} gave a wrong answer: {error!r}"[:300], hint) from None


def _endpoints(client: OAuth2Client, provider: Provider) -> Any:
    url = provider.url.rstrip("/")
    if provider.kind == "github":
        return {
            "authorization_endpoint": f"{url}/login/oauth/authorize",
            "token_endpoint": f"{url}/login/oauth/access_token",
            "token_endpoint_auth_methods_supported": ["client_secret_post"],
        }
    document = _public(client, f"{url}/.well-known/openid-configuration")
    if document["issuer"].rstrip("/") != url:
        raise ValueError(f"its issuer is {document['issuer']}")
    return document


def _public(client: OAuth2Client, url: str) -> Any:
    return client.request("GET", url, withhold_token=True).raise_for_status().json()


def _verified(client: OAuth2Client, provider: Provider, endpoints: Any, id_token: str, nonce: str) -> Any:
    header, keys = jwt.get_unverified_header(id_token), _public(client, endpoints["jwks_uri"])["keys"]
    keys = [key for key in keys if key.get("use", "sig") == "sig" and header.get("kid") in (None, key.get("kid"))]
    keys = [key for key in keys if key["kty"] == _KEY_TYPES.get(header.get("alg", ""))]
    if len(keys) != 1:
        raise jwt.InvalidTokenError("it is not signed with one of the provider's public keys")
    claims = jwt.decode(
        id_token, jwt.PyJWK(keys[0], keys[0].get("alg", header["alg"])), list(_KEY_TYPES),
        audience=provider.client_id, issuer=endpoints["issuer"], leeway=_CLOCKS_DIFFER_S,
        options={"require": ["exp", "iat", "sub"]},
    )  # fmt: skip
    is_for_it_alone = claims["aud"] in (provider.client_id, [provider.client_id])
    if claims.get("nonce") != nonce or claims.get("azp", is_for_it_alone and provider.client_id) != provider.client_id:
        raise jwt.InvalidTokenError("it was made for another sign-in")
    return claims


def _from_claims(provider: Provider, claims: Any) -> Identity:
    groups = claims.get(provider.groups_claim) or []
    groups, login = [groups] if isinstance(groups, str) else groups, claims.get("preferred_username")
    held = [f"group:{group}" for group in groups]
    if provider.kind != "oidc":  # a team is ORG:TEAM there, and is written as on GitHub
        held = [f"user:{claims['preferred_username']}", *(f"group:{group.replace(':', '/')}" for group in groups)]
    elif claims.get("email_verified") in (True, "true") and claims.get("email"):
        held += _of_address(login := claims["email"])
    return Identity(claims["sub"], str(login or claims.get("name") or claims["sub"]), held)


def _on_github(client: OAuth2Client, api_url: str) -> Identity:
    def listed(path: str) -> Iterator[Any]:
        for page in range(1, _MAX_PAGES + 1):
            response = client.get(f"{api_url}{path}", params={"per_page": 100, "page": page})
            if response.status_code in (403, 404):  # it was not granted the scope, which only earns less
                return
            yield from response.raise_for_status().json()
            if "next" not in response.links:
                return

    user = client.get(f"{api_url}/user").raise_for_status().json()
    held = [f"user:{user['login']}", *(f"group:{each['login']}" for each in listed("/user/orgs"))]
    held += [f"group:{team['organization']['login']}/{team['slug']}" for team in listed("/user/teams")]
    held += [claim for each in listed("/user/emails") if each["verified"] for claim in _of_address(each["email"])]
    return Identity(str(user["id"]), user["login"], held)


def _of_address(address: str) -> list[str]:
    return [f"email:{address}", f"domain:{address.rpartition('@')[2]}"]
