"""The cache's pages, in real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import DESKTOP, PHONE, chromium, serious_violations, sign_in, window
from tests.support.cache_protocols import PROTOCOLS, TURBO

pytestmark = pytest.mark.console

MARKUP = "<img/src=x/onerror=alert(1)>\"'&amp;"


def test_the_pages_show_rates_writers_and_readers_and_an_admin_purges_one(repo):
    main, reader = repo.token("protected", name=MARKUP), repo.token("pull-request", name="pull 7", scope=MARKUP)
    TURBO.put(main, "shared", bytes(3 << 10))
    PROTOCOLS["actions-v2"].put(main, MARKUP, b"archive")
    TURBO.put(reader, "own", b"own")
    assert [bool(TURBO.get(reader, key)) for key in ("shared", "shared", "shared", "absent")] == [True] * 3 + [False]
    with chromium() as browser, window(browser) as page:
        sign_in(page, repo.site, "admin")
        page.get_by_role("link", name="Cache", exact=True).click()
        page.get_by_label("Repository").select_option(repo.name)
        page.get_by_role("button", name="Show").click()
        expect(page.locator(".stat", has_text="Hit rate")).to_contain_text("75%")
        expect(page.locator(".stat", has_text="Restored")).to_contain_text("9 KiB")
        overview = page.url
        page.get_by_role("link", name=MARKUP).click()
        expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
        expect(page.get_by_role("row", name=reader.writer).get_by_role("cell").nth(2)).to_have_text("3")
        writer = page.url
        for address in (overview, f"{repo.site.url}/cache-writer?writer={reader.writer}", writer):
            page.goto(address)
            assert page.locator("main img").count() == 0, address
            for scheme, size in (("dark", PHONE), ("light", DESKTOP)):
                page.emulate_media(color_scheme=scheme)
                page.set_viewport_size(size)
                assert not serious_violations(page), (address, scheme)
                assert page.evaluate("document.documentElement.scrollWidth") <= size["width"], address

        page.once("dialog", lambda dialog: dialog.accept() if "its 2 entries" in dialog.message else dialog.dismiss())
        page.get_by_role("button", name="Purge").click()
        expect(page.get_by_role("status").filter(has_text="It has been purged")).to_be_visible()
        expect(page.get_by_role("row", name=reader.writer)).to_be_visible()
    assert (TURBO.get(reader, "shared"), TURBO.get(reader, "own")) == (None, b"own")
