"""The job page and the overview in real Chromium, and the same records over MCP and on the command line."""

import anyio
import pytest
from playwright.sync_api import expect

from keyrun.model.units import GIB, MIB
from tests.support.browser import DESKTOP, PHONE, chromium, serious_violations, sign_in, window
from tests.support.github_actions import DAY
from tests.support.mcp import called, served
from tests.support.repo import Repo, clean_env, wait_until

pytestmark = pytest.mark.pools

MARKUP = "<img/src=x/onerror=alert(1)>\"'&amp;"
IMAGE = "ab" * 32


def recorded(pool, host, seconds, conclusion="succeeded", age_s=0, steps=None, **report):
    """A job whose wait, start and run are then made as long as `seconds` says."""
    queued = pool.pull(name=MARKUP)
    queued.job.steps = steps or [("Build", 40), ("Test", 20)]
    host.run(queued, conclusion, **report)
    job, (wait_s, start_s, run_s) = pool.of(queued, status="ended")["job"], seconds
    with pool.site.records() as db:
        end = db.value("SELECT ended_at FROM pool_jobs WHERE id = ?", job) - age_s
        times = end - run_s - start_s - wait_s, end - run_s - start_s, end - run_s, end
        db.execute(
            "UPDATE pool_jobs SET queued_at = ?, granted_at = ?, started_at = ?, ended_at = ? WHERE id = ?",
            (*times, job),
        )
        db.execute("DELETE FROM pool_events WHERE job = ? AND phase = 'wait'", (job,))
        db.execute(
            "INSERT INTO pool_events (job, at, phase, text) VALUES (?, ?, 'wait', 'Held: agent budget')",
            (job, times[0]),
        )
    return job


@pytest.fixture
def slow(pool):
    """A failed job, after three passes in its week and one before."""
    host = pool.hand_host()
    for wait_s in (2, 3, 9):
        recorded(pool, host, (wait_s, 4, 63), cache_s=2, upload_s=1, restored_bytes=MIB)
    recorded(pool, host, (999, 999, 999), age_s=8 * DAY)
    restore = {"protocol": "actions", "key": MARKUP, "tier": "bucket", "bytes": GIB, "seconds": 30, "space": "shared"}
    tests = {
        "passed": 7,
        "failed": 1,
        "flaky": 0,
        "skipped": 2,
        "notes": [],
        "failures": [{"test_id": "t://a#b", "message": MARKUP}],
    }
    refused = {"host": "example.invalid:443", "is_allowed": False, "times": 2, "sent": 0, "received": 0}
    return recorded(
        pool, host, (123, 60, 191), "failed", steps=[("Build", 140), ("Test", 20)], image=IMAGE, cache_s=30, upload_s=1,
        hits=1, misses=3, restored_bytes=GIB, restores=[restore], tests=tests, connections=[refused],
    )  # fmt: skip


@pytest.mark.console
def test_the_job_page_and_the_overview(pool, slow):
    site, host = pool.site, pool.hand_host()
    site.api("PUT", "/budgets", body={"kind": "project", "name": pool.name, "period": "day", "usd": 50})
    broken = pool.queue(name=MARKUP)
    for _ in range(2):
        host.end(host.start(), "failed", MARKUP)
    with site.records() as db:  # so that the pause outlasts the browser's start
        db.execute("UPDATE pool_jobs SET not_before = not_before + 600 WHERE repository = ?", (pool.name,))
    with chromium() as browser, window(browser, permissions=["clipboard-read", "clipboard-write"]) as page:
        sign_in(page, site, "admin")
        page.get_by_role("link", name="Pools", exact=True).click()
        overview, section = page.url, page.locator(f"#pool-{pool.name}")
        expect(section.get_by_role("row", name="People").get_by_role("cell").nth(4)).to_have_text("1")
        expect(page.get_by_role("row", name=f"project {pool.name}")).to_contain_text("$50.00")
        section.get_by_role("link", name=f"Jobs of {pool.name}").click()
        listing = page.url
        expect(page.locator(f"#{pool.of(broken)['job']}")).to_contain_text("after a pause")
        page.locator(f"#{slow}").get_by_role("link").click()

        expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
        rows = [row.split() for row in page.locator("#phases tbody tr").all_inner_texts()]
        assert rows == [
            ["Wait", "2m3s", "3s"],
            ["Start", "1m", "4s"],
            ["Cache", "30s", "2s"],
            ["Steps", "2m40s", "1m"],
            ["Upload", "1s", "1s"],
        ]
        assert [" ".join(text.split()) for text in page.locator("#slower .card").all_inner_texts()] == [
            "Wait took 2m more. Held: agent budget (2m3s).",
            'Steps took 1m40s more. The step "Build" took 2m20s, and usually 40s. '
            "It had 3 cache misses, and usually 0. The pool refused example.invalid:443.",
            "Start took 56s more. Nothing that was recorded explains it.",
            "Cache took 28s more. It restored 1 GiB, and usually 1 MiB. 1 GiB were not on its host, and usually 0 B.",
        ]
        cells = page.locator("#cache tbody td").all_inner_texts()
        assert cells == [MARKUP, "actions", "bucket", "1 GiB", "30s", "protected branches"]
        expect(page.locator("#tests .stat", has_text="Passed")).to_contain_text("7")
        expect(page.locator("#tests tbody")).to_contain_text(MARKUP)
        page.get_by_role("button", name="Copy the box command").click()
        command = f"keyrun vm pull {IMAGE[:12]} && keyrun box --image {IMAGE[:12]} --cpus 4 --memory 1024MiB --network"
        wait_until(lambda: page.evaluate("navigator.clipboard.readText()") == command)

        for address in (page.url, listing, overview):
            page.goto(address)
            assert page.locator("main img").count() == 0, address
            for scheme, size in (("dark", PHONE), ("light", DESKTOP)):
                page.emulate_media(color_scheme=scheme)
                page.set_viewport_size(size)
                assert not serious_violations(page), (address, scheme)
                assert page.evaluate("document.documentElement.scrollWidth") <= size["width"], address
        expect(section.locator(".notice.FAILED")).to_contain_text(MARKUP)
        section.get_by_role("button", name="Resolve").click()
        expect(section.locator(".notice.FAILED")).to_have_count(0)


def test_agents_and_the_command_line_get_the_same_records(pool, slow, tmp_path):
    site, whole = pool.site, pool.site.api("GET", f"/pool-jobs/{slow}")

    async def main():
        async with served(site, site.token("agent", repositories=[pool.name])) as client:
            assert await called(client, "ci_pool_job", job=slow) == whole
            assert [each["job"] for each in (await called(client, "ci_pool_jobs", pull_request=5))["jobs"]] == [slow]
            assert [each["name"] for each in (await called(client, "ci_pools"))["pools"]] == [pool.name]

    anyio.run(main)
    laptop = Repo(tmp_path, clean_env(tmp_path) | {"KEYRUN_SERVER": site.url, "KEYRUN_TOKEN": site.owner})
    assert laptop.json("pool", "job", slow) == whole
    assert "cache took 28s more: it restored 1 GiB" in laptop.keyrun("pool", "job", slow).stdout.decode()
    assert slow in laptop.keyrun("pool", "jobs", "--repo", pool.name).stdout.decode()
    replayed = laptop.json("pool", "simulate", pool.name, "--hosts", "1x4c")
    assert [(lane["jobs"], lane["never_started"]) for lane in replayed["lanes"]] == [(0, 0), (0, 0), (4, 0), (0, 0)]
    paused = laptop.json("pool", "simulate", pool.name, "--cap", "people=0")
    assert paused["lanes"][2]["never_started"] == 4 and pool.shown["lanes"][2]["cap"] is None

    name = f"{pool.name}-2"
    made = laptop.keyrun(
        "pool",
        "create",
        name,
        "--size",
        "8c",
        "--size",
        "gpu=8c,48GiB,1gpu",
        "--size",
        "vm=4c,kvm",
        "--floor",
        "agents=8",
    )
    assert (
        "keyrun-8c (8 vCPUs, 32 GiB), keyrun-gpu (8 vCPUs, 48 GiB, 1 GPU), keyrun-vm (4 vCPUs, 16 GiB, nested KVM)"
        in made.stdout.decode()
    )
    changed = laptop.json("pool", "set", name, "--cap", "agents=64", "--allow-host", "Example.org")["settings"]
    assert (changed["lanes"][3], changed["allowed_hosts"]) == (
        {"lane": "agents", "floor": 8, "cap": 64},
        ["example.org"],
    )
    assert (
        name in laptop.keyrun("pool", "list").stdout.decode()
        and "forks" in laptop.keyrun("pool", "show", name).stdout.decode()
    )
    token = site.token("pool", pool=name)
    laptop.json("pool", "remove", name)
    site.api("GET", "/token", token, 401)
