"""Real Chromium, and the console over plain HTTP for what needs no browser."""

import json
import re
import shutil
from contextlib import contextmanager
from html import unescape

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from tests.support.repo import Repo, finish
from tests.support.services import loopback_client

PHONE, DESKTOP = {"width": 360, "height": 740}, {"width": 1280, "height": 900}

expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "install Chromium, as .ci/run does"
    # It can then reach nothing but loopback.
    only_loopback = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-quic"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=only_loopback) as browser,
    ):
        yield browser


@contextmanager
def window(browser, **options):
    """A script's error, or anything that the content security policy has to stop, fails the test."""
    problems = []
    with browser.new_context(viewport=DESKTOP, **options) as context:
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("console", lambda said: "Content Security Policy" in said.text and problems.append(said.text))
        yield page
    assert not problems


@contextmanager
def laptop_console(repo):
    """It starts with a signal ignored, as under nohup."""
    as_nohup = Repo(repo.path, repo.env, ["sh", "-c", 'trap "" HUP; exec "$@"', "sh", *repo.command])
    process = as_nohup.start("console", "--no-browser", "--json")
    try:
        yield json.loads(process.stdout.readline())["url"]
    finally:
        process.terminate()
        finish(process)


def invitation(site, role, name=None):
    return site.on_server("invite", name or f"The {role}", "--role", role)["url"]


def sign_in(page, site, role):
    page.goto(invitation(site, role))
    page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def serious_violations(page):
    found = Axe().run(page, options={"resultTypes": ["violations"], "preload": False}).response["violations"]
    serious = (each for each in found if each["impact"] in ("serious", "critical"))
    return [(each["id"], each["nodes"][0]["html"], each["nodes"][0]["failureSummary"]) for each in serious]


def text_of(response):
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


@contextmanager
def person(site, role, name=None):
    """An HTTP client with a person's cookie. `send_form` posts a form as that person's browser would."""
    url, _, link = invitation(site, role, name).partition("/sign-in?link=")
    with loopback_client(base_url=url) as client:
        assert client.post("/sign-in", data={"link": link}).status_code == 303
        yield with_forms(client)


def with_forms(client):
    client.csrf = re.search(r'name="csrf" value="(\w+)"', client.get("/runs").text)[1]
    client.send_form = lambda path, query=None, **form: client.post(
        path, params=query, data={"csrf": client.csrf} | form
    )
    return client
