"""Signing in: links, OpenID Connect and GitHub's OAuth. tests/server/test_console.py does it with a real Gitea."""

import re
import time
from contextlib import contextmanager

import pytest

from keyrun.ci.config import read_config
from keyrun.model.errors import UsageError
from tests.support.browser import invitation, person, text_of, with_forms
from tests.support.identity import CLIENT, SECRET, identity_provider, new_key
from tests.support.services import loopback_client
from tests.support.site import Site

ROLES = {"owner": ["id:7"], "admin": ["group:Ops", "email:root@example.invalid"], "viewer": ["domain:example.invalid"]}
ON_GITHUB = {
    "owner": ["user:Root"],
    "admin": ["group:acme/platform"],
    "member": ["group:acme"],
    "viewer": ROLES["viewer"],
}


@pytest.fixture(scope="module")
def provider():
    with identity_provider() as server:
        yield server


@pytest.fixture(scope="module")
def served(provider, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sign-in")
    (folder / "secret").write_text(f"{SECRET}\r\n", "utf-8-sig")
    common = {"url": provider.url, "client_id": CLIENT, "client_secret_file": "../../secret"}
    ways = {
        "company": common | {"kind": "oidc", "roles": ROLES},
        "hub": common | {"kind": "github", "roles": ON_GITHUB},
    }
    with Site(folder, sign_in=ways, worker={"enabled": False}) as site:
        yield site


@contextmanager
def browser_at(site):
    with loopback_client(base_url=site.url, follow_redirects=True) as client:
        yield client


def role_after(site, way):
    with browser_at(site) as client:
        response = client.get(f"/sign-in/{way}")
        if response.status_code == 200:
            return re.search(r'class="tag">(\w+)<', response.text)[1]
        assert client.get("/runs").status_code == 401
        return response.status_code


@pytest.mark.parametrize(
    ("claims", "role"),
    [
        ({"sub": "7", "groups": ["Ops"]}, "owner"),
        ({"groups": "Ops"}, "admin"),
        ({"groups": ["ops"]}, 403),
        ({"email": "Root@Example.invalid", "email_verified": True}, "admin"),
        ({"email": "x@example.invalid", "email_verified": True}, "viewer"),
        ({"email": "root@example.invalid", "email_verified": False}, 403),
        ({"email": "root@example.invalid"}, 403),
        ({"sub": "7", "email_verified": True}, "owner"),
        ({"email": "x@sub.example.invalid", "email_verified": True, "preferred_username": "7"}, 403),
    ],
)
def test_oidc_claims_give_the_highest_role_that_matches(served, provider, claims, role):
    provider.sign_in_as({"sub": "1"} | claims)
    assert role_after(served, "company") == role


@pytest.mark.parametrize(
    "spoilt",
    [
        {"in_token": {"nonce": "of another sign-in"}},
        {"in_token": {"aud": "another-client"}},
        {"in_token": {"aud": [CLIENT, "another-client"], "azp": "another-client"}},
        {"in_token": {"aud": [CLIENT, "another-client"]}},
        {"in_token": {"iss": "http://127.0.0.1:1"}},
        {"in_token": {"exp": 1}},
        {"in_token": {"sub": "8"}},
        {"key": new_key},
        {"algorithm": "none"},
        {"algorithm": "HS256", "key": lambda: SECRET * 4},
    ],
)
def test_an_id_token_that_is_not_for_this_sign_in_is_refused(served, provider, spoilt):
    provider.sign_in_as({"sub": "7"}, **{name: value() if name == "key" else value for name, value in spoilt.items()})
    assert role_after(served, "company") == 400


def test_an_address_is_verified_only_by_what_gave_it(served, provider):
    root, other = {"email": "root@example.invalid"}, {"email": "x@other.invalid"}
    for info, in_token in ((root, {"email_verified": True}), (other | {"email_verified": True}, root)):
        provider.sign_in_as({"sub": "1"} | info, in_token=in_token)
        assert role_after(served, "company") == 403


def test_github_gives_roles_by_user_organization_team_and_verified_address(served, provider):
    teams = [{"slug": f"t{n}", "organization": {"login": "acme"}} for n in range(100)]
    teams.append({"slug": "platform", "organization": {"login": "Acme"}})
    for about, role in (
        ({"login": "root"}, "owner"),
        ({"teams": teams}, "admin"),
        ({"orgs": [{"login": "acme"}], "teams": teams[:100]}, "member"),
        ({"emails": [{"email": "x@example.invalid", "verified": True}]}, "viewer"),
        ({"emails": [{"email": "x@example.invalid", "verified": False}]}, 403),
    ):
        provider.sign_in_as({"id": 7, "login": "somebody"} | about)
        assert role_after(served, "hub") == role


def test_only_the_browser_that_began_can_finish_and_only_once_and_it_stays_on_this_site(served, provider):
    provider.sign_in_as({"sub": "7"})
    with browser_at(served) as own, browser_at(served) as other:
        began = own.get("/sign-in/company", params={"then": "//127.0.0.1:1/x"}, follow_redirects=False)
        callback = own.get(began.headers["location"], follow_redirects=False).headers["location"]
        other.get("/sign-in/company", follow_redirects=False)
        assert "not begun in this browser" in text_of(other.get(callback))
        assert own.get(callback.replace("/company/", "/hub/")).status_code == 400
        assert "another provider" in text_of(own.get(callback.replace("iss=http", "iss=https")))
        assert str(own.get(callback).url) == f"{served.url}/127.0.0.1:1/x"
        assert (own.get("/runs").status_code, own.get(callback).status_code) == (200, 400)


def test_a_link_works_once_and_a_session_until_it_expires_or_is_ended(site):
    url, _, link = invitation(site, "member", "<Once>").partition("/sign-in?link=")
    with loopback_client(base_url=url) as client, person(site, "admin") as admin:
        assert "Welcome, &lt;Once&gt;" in client.get("/sign-in", params={"link": link}).text
        assert client.get("/runs", headers={"authorization": f"Bearer {link}"}).status_code == 401
        assert client.post("/sign-in", data={"link": link}, headers={"sec-fetch-site": "cross-site"}).status_code == 403
        cookie = client.post("/sign-in", data={"link": link}).headers["set-cookie"]
        assert "HttpOnly" in cookie and "SameSite=lax" in cookie
        assert client.post("/sign-in", data={"link": link}).status_code == 404
        site.api("GET", "/token", secret := re.search("=(.*?);", cookie)[1], 401)
        assert secret not in str([site.api("GET", "/sign-ins"), site.servers[0].lines])

        assert admin.send_form("/invite", name="Boss", role="admin").status_code == 403
        assert "/sign-in?link=" in admin.send_form("/invite", name="New", role="member").text
        (own,) = (each for each in site.api("GET", "/sign-ins")["sign_ins"] if each["name"] == "<Once>")
        with_forms(client)
        assert admin.send_form("/end-sign-in", {"sign_in": own["id"]}).status_code == 303
        assert client.get("/runs").status_code == client.send_form("/sign-out").status_code == 401
        with site.records() as db:
            db.execute("UPDATE sign_ins SET expires_at = ? WHERE name = 'The admin'", (time.time(),))
        assert admin.get("/runs").status_code == 401


def test_behind_tls_the_cookie_is_secure_and_for_this_host_alone(single):
    link = invitation(single, "viewer").partition("link=")[2]
    with loopback_client(base_url=single.url, headers={"x-forwarded-proto": "https"}) as client:
        cookie = client.post("/sign-in", data={"link": link}).headers["set-cookie"]
        assert cookie.startswith("__Host-keyrun-session=") and cookie.endswith("Path=/; SameSite=lax; Secure")
        assert client.get("/runs", headers={"cookie": cookie.partition(";")[0]}).status_code == 200


@pytest.mark.parametrize(
    ("kind", "url", "roles", "said"),
    [
        ("oidc", "https://id.invalid", '{admin = ["user:root"]}', "can match nobody"),
        ("gitea", "https://id.invalid", '{admin = ["root"]}', "can match nobody"),
        ("oidc", "https://id.invalid", '{agent = ["everyone"]}', "sign_in.way.roles.agent"),
        ("github", "https://github.com", '{member = ["everyone"]}', "can only be a viewer"),
    ],
)
def test_roles_that_cannot_work_as_meant_stop_the_start(tmp_path, kind, url, roles, said):
    section = (
        f'[sign_in.way]\nkind = "{kind}"\nurl = "{url}"\nclient_id = "a"\nclient_secret_file = "b"\nroles = {roles}'
    )
    (tmp_path / "keyrun.toml").write_text(section)
    with pytest.raises(UsageError, match=said):
        read_config(str(tmp_path / "keyrun.toml"))
