"""GitHub's real runner on a machine that keyrun has set up or has hooks in, and what a server makes of its reports."""

import os
import signal
import socket
import subprocess
from contextlib import closing

import pytest

from tests.support.browser import PHONE, chromium, serious_violations, sign_in, window
from tests.support.github_actions import EXIT_1, Job, ago, failed
from tests.support.health import GIB, MIB, heartbeat, job_report
from tests.support.insights import SLUG, codes, only, pytest_log
from tests.support.machine import ADD_KEY, HEARTBEAT, KEYCTL, Machine, awaited, memory_cap, running
from tests.support.prepare import RUNNER
from tests.support.repo import processes_with, wait_until
from tests.support.services import free_port

pytestmark = pytest.mark.machines

CAP = 768 * MIB
HOG = "python3 -c 'kept = [b\"x\" * (1 << 24) for _ in range({})]; import time; time.sleep(1)'"
SYSCALL = "python3 -c 'import ctypes, sys; sys.exit(ctypes.CDLL(None).syscall({}) < 0)'"
EXIT_137 = "Process completed with exit code 137."
MARKUP = "<img/src=x/onerror=alert(1)>"


@pytest.fixture
def repo(hub):
    return hub.with_actions(SLUG, files={"tests/test_app.py": ""})


class Watching:
    """A key of its own keeps each test's machines from the others that share the server."""

    def __init__(self, site, hub):
        self.site, self.name = site, f"app-{os.urandom(4).hex()}"
        body = {"name": self.name, "url": f"{hub.url}/{SLUG}", "token": hub.token, "insights_only": True}
        site.api("POST", "/repos", body=body)
        self.key = site.token("health", repositories=[self.name])
        self.env = {"KEYRUN_SERVER": site.url, "KEYRUN_RUNNER_KEY": self.key}

    def status(self, refresh=False):
        return self.site.api("GET", "/actions/overview", repo=self.name, refresh=refresh)

    def machine(self):
        return next(iter(self.status()["machines"]), {})

    def verdict(self, run):
        (job,) = self.site.api("GET", "/actions/verdict", repo=self.name, run=run.id)["jobs"]
        return job

    def send(self, what, body, status=200):
        return self.site.api("POST", f"/health/{what}", self.key, status, body)


def test_the_service_gives_each_job_a_new_runner_and_sandbox_and_a_kill_for_memory_is_the_machines(
    single, hub, repo, tmp_path
):
    watching, hub.release = Watching(single, hub), RUNNER.read_bytes()
    machine, marker = Machine(tmp_path, hub, **watching.env), f"left-{os.urandom(4).hex()}"
    assert not machine.add("--label", "runner")["warnings"]
    leaves = f"""
        find /tmp -mindepth 1 -delete; git config --global user.name me; [ ~task = "$HOME" ]; lscpu
        for place in . ~ /tmp /var/tmp /dev/shm /workspace/bin "$RUNNER_TOOL_CACHE"; do echo x >"$place/{marker}"; done
        {SYSCALL.format(f'{ADD_KEY}, b"user", b"note", b"x", 1, -3')}
        cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes 2>/dev/null | grep -x {CAP}
        if echo 'exit 1' >/dev/keyrun/job-started.sh || echo 1 >/sys/fs/cgroup/memory/tasks; then exit 1; fi
        RUNNER_TRACKING_ID= setsid bash -c 'exec -a {marker} sleep 600' </dev/null >/dev/null 2>&1 &
        if touch /usr/{marker} || ls {tmp_path} || sudo true; then exit 1; fi
        if grep -saF -e {hub.token} -e {watching.key} -q /proc/[0-9]*/environ; then exit 1; fi
        echo "::error::$(id -un) $(find /workspace /tmp /dev -name {marker} | wc -l)"
        {HOG.format(8)}"""
    looks = f"""echo "::error::$(find /workspace /tmp /dev -name {marker} | wc -l) files" """
    searches = SYSCALL.format(f'{KEYCTL}, 10, -3, b"user", b"note", 0')
    looks = f"if {searches}; then exit 1; fi; {looks}"
    jobs = [hub.queue_job(SLUG, script) for script in (leaves, f"{looks}; {HOG.format(200)}")]
    with memory_cap(CAP) as group, closing(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)) as systemd:
        systemd.bind(f"\0{marker[5:]}")
        with machine.service(group=group, NOTIFY_SOCKET=f"@{marker[5:]}") as service:
            awaited(service, lambda: jobs[0].result)
            awaited(service, lambda: jobs[1].result)
            assert systemd.recv(100, socket.MSG_DONTWAIT) == b"READY=1"
            assert (jobs[0].job.conclusion, jobs[0].said) == ("success", ["task 6"])
            assert (jobs[1].said, processes_with(marker)) == (["0 files", EXIT_137], [])
            awaited(service, lambda: len(hub.sessions) == 3)
            with machine.service(HEARTBEAT) as beating:
                awaited(beating, lambda: watching.machine()["status"] == "reporting")
            status = watching.status(refresh=True)

            last = hub.queue_job(SLUG, "sleep 1")
            awaited(service, lambda: last.runner)
            service.send_signal(signal.SIGTERM)
            assert (service.wait(60), last.job.conclusion, repo.runners) == (0, "success", [])

    killed = watching.verdict(jobs[1].run)
    assert (killed["verdict"], killed["cause"], killed["is_certain"]) == ("machine", "out_of_memory", True)
    assert killed["reason"] == "the kernel killed 1 process for memory, under a cap of 768 MiB"
    (box,), (runner,) = status["machines"], status["runners"]
    assert (box["name"], box["reported_jobs"], box["killed_jobs"]) == ("box", 2, 1)
    assert 128 * MIB < box["peak_memory"] <= CAP
    (own,) = (each for each in box["runners"] if each["name"] == "keyrun-box-1")
    assert (own["repo"], own["memory_cap"], own["oom_kills"]) == (SLUG, CAP, 1) and 0 < own["memory_used"] < CAP
    assert (runner["name"], runner["machine"], runner["status"], runner["jobs"]) == ("keyrun-box-1", "box", "online", 2)
    assert only(status["advice"], "memory_kills")["evidence"]["run"] == jobs[1].run.id
    assert len({each["name"] for each in hub.registrations.values()}) == 3
    assert hub.registrations[1]["labels"][:3] + hub.registrations[1]["labels"][4:] == [
        *("keyrun-box", "self-hosted", "linux", "runner")
    ]
    assert sum(path.startswith("/releases/") for _, path, _ in hub.requests) == 1
    assert not list(machine.root.rglob("job-*")) and hub.token not in service.log.read_text()


def test_with_the_server_hanging_or_down_the_services_job_passes_and_an_idle_runner_is_deregistered(
    hub, repo, tmp_path
):
    hub.release = RUNNER.read_bytes()
    machine = Machine(tmp_path, hub)
    machine.add("--host", "lonely")  # or the heartbeat of a test that runs meanwhile would take it for its own
    with socket.create_server(("127.0.0.1", 0)) as hanging:
        health = {"KEYRUN_SERVER": f"http://127.0.0.1:{hanging.getsockname()[1]}", "KEYRUN_RUNNER_KEY": "key"}
        with machine.service(**health) as service:
            queued = hub.queue_job(SLUG, "true")
            assert awaited(service, lambda: queued.result)["conclusion"] == "succeeded"
            awaited(service, lambda: len(hub.sessions) == 2)
            hanging.close()
            awaited(service, lambda: f"the report on run {queued.run.id} was not taken" in service.log.read_text())
            while_down = hub.queue_job(SLUG, "true")
            assert awaited(service, lambda: while_down.result)["conclusion"] == "succeeded"
            awaited(service, lambda: len(hub.sessions) == 3)
            awaited(service, lambda: f"the report on run {while_down.run.id} was not taken" in service.log.read_text())
            service.kill()
    with machine.service() as service:
        awaited(service, lambda: len(hub.sessions) == 4)
        assert [runner["id"] for runner in repo.runners] == [4]
        service.send_signal(signal.SIGTERM)
        assert (service.wait(60), repo.runners) == (0, [])


def test_hooks_in_another_runner_report_beside_an_earlier_hook(single, hub, repo, tmp_path):
    watching, folder = Watching(single, hub), tmp_path / "runner"
    folder.mkdir()
    subprocess.run(["tar", "-xzf", RUNNER, "--no-same-owner", "-C", folder], check=True)
    (tmp_path / "mine.sh").write_text(f'echo "$GITHUB_JOB" >{tmp_path}/mine.ran')
    (folder / ".env").write_text(f"ACTIONS_RUNNER_HOOK_JOB_STARTED={tmp_path}/mine.sh\n")
    machine = Machine(tmp_path, hub, KEYRUN_SERVER=single.url)
    machine.keyrun("runner", "key", "--stdin", stdin=watching.key.encode())
    assert not machine.json("runner", "hooks", "install", "--dir", folder, "--host", "old-box")["warnings"]
    env = {"PATH": os.defpath, "HOME": str(tmp_path), "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1", "DOTNET_LTTNG": "0"}
    env["ACTIONS_RUNNER_INPUT_JITCONFIG"] = hub.register_runner(SLUG, "old-1")
    command, is_measured = [folder / "bin/Runner.Listener", "run"], "ls ../../../keyrun-hooks/measuring-*"
    with memory_cap(CAP) as group, running(command, env, tmp_path / "log", group, folder) as listener:
        awaited(listener, lambda: hub.sessions)
        beat = machine.json("runner", "heartbeat", "--once", "--host", "old-box")
        (own,) = (each for each in beat["runners"] if each["name"] == "old-1")
        assert (own["repo"], own["memory_cap"], own["oom_kills"]) == (SLUG, CAP, 0)
        queued = hub.queue_job(SLUG, f"until {is_measured}; do sleep 0.1; done", HOG.format(200))
        awaited(listener, lambda: queued.result)
        wait_until(lambda: not list(folder.glob("keyrun-hooks/measuring-*")))
    assert (queued.said, (tmp_path / "mine.ran").read_text()) == ([EXIT_137], "test\n")
    killed, status = watching.verdict(queued.run), watching.status(refresh=True)
    assert (killed["verdict"], killed["cause"], killed["is_certain"]) == ("machine", "out_of_memory", True)
    assert (status["jobs"][0]["place"], status["machines"][0]["reported_jobs"]) == ("old-box", 1)


@pytest.mark.parametrize("server", ["down", "hanging", "keyless", "uninstalled"])
def test_the_hooks_end_well_whatever_is_wrong(server, hub, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/Runner.Listener").touch()
    machine = Machine(tmp_path, hub)
    scripts = machine.json("runner", "hooks", "install", "--dir", tmp_path)["scripts"]
    job = {"RUNNER_NAME": "r", "GITHUB_REPOSITORY": SLUG, "GITHUB_RUN_ID": "1", "GITHUB_RUN_ATTEMPT": "1"}
    job |= {"GITHUB_JOB": "test", "PATH": os.defpath}
    with socket.create_server(("127.0.0.1", 0)) as hanging:
        port = hanging.getsockname()[1] if server == "hanging" else free_port()
        if server != "keyless":
            machine.write({"home/runner-key": "key", "home/runner-server": f"http://127.0.0.1:{port}"})
        if server == "uninstalled":
            machine.write({scripts[0]: (tmp_path / scripts[0]).read_text().replace("/python", "/gone")})
        for script in scripts:
            done = subprocess.run(["bash", "-e", "-o", "pipefail", script], env=job, capture_output=True)
            assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
        if server == "hanging":
            hanging.settimeout(60)
            with hanging.accept()[0] as waiting:
                assert waiting.recv(100).startswith(b"POST /api/v1/health/job")
                # The hooks have ended while the report is still waiting.
                assert list(tmp_path.glob("keyrun-hooks/measuring-*"))
    said = {"keyless": "no health key", "uninstalled": "No such file"}.get(server, "was not taken")
    wait_until(lambda: said in (tmp_path / "keyrun-hooks/last.log").read_text())


def test_the_key_is_saved_closed_never_shown_and_good_for_nothing_else(single, hub, tmp_path):
    machine = Machine(tmp_path, hub, KEYRUN_SERVER=single.url, KEYRUN_TOKEN=single.owner)
    done, saved = machine.keyrun("runner", "key"), machine.home / "runner-key"
    first = saved.read_text().strip()
    assert saved.stat().st_mode & 0o777 == 0o600 and first not in done.text + done.stderr
    assert not machine.json("runner", "key")["is_new"]
    for path in ("/", "/ci", "/sign-in", "/static/console.css", "/api/v1/health", "/api/v1/nothing"):
        answer = single.http.get(single.url + path, headers={"Authorization": f"Bearer {first}"})
        assert answer.status_code == 403, path
    assert first not in str(rotated := machine.json("runner", "key", "--rotate"))
    single.api("GET", "/health/key", first, 401)
    second = saved.read_text().strip()
    assert single.api("GET", "/health/key", second)["id"] == rotated["id"]

    stronger = machine.json("runner", "key", "--stdin", stdin=single.owner.encode(), status=2)
    assert (stronger["error"]["code"], saved.read_text().strip()) == ("not_a_health_key", second)
    assert (
        machine.json("runner", "key", "--stdin", stdin=second.encode("utf-16"), status=2)["error"]["code"] == "no_token"
    )
    given = single.token("health", repositories=["none"])
    machine.keyrun("runner", "key", "--stdin", stdin=f"\ufeff{given}\r\n".encode())
    assert saved.read_text() == f"{given}\n"
    elsewhere = machine.using(KEYRUN_SERVER=f"http://127.0.0.1:{free_port()}")
    assert elsewhere.json("runner", "heartbeat", "--once")["use"]["memory_total"]
    assert elsewhere.using(KEYRUN_RUNNER_KEY=given).error("runner", "heartbeat", "--once", status=3)
    keyless = machine.using(KEYRUN_HOME=tmp_path / "empty")
    assert keyless.error("runner", "heartbeat", "--once")["code"] == "no_runner_key"
    assert keyless.json("runner", "heartbeat", "--dry-run").keys() == heartbeat().keys()

    fresh = Machine(tmp_path / "fresh", hub, KEYRUN_SERVER=single.url, KEYRUN_TOKEN=single.owner)
    hub.with_actions(SLUG)
    tokens = single.api("GET", "/tokens")
    assert HEARTBEAT in str(fresh.add("--dry-run")["commands"]) and single.api("GET", "/tokens") == tokens
    added, files = fresh.add(), fresh.files()
    made = (fresh.home / "runner-key").read_bytes()
    assert files["etc/keyrun-runner/runner-key"] == made and made.decode().strip() not in str(added)
    assert single.owner.encode() not in b"".join(each for each in files.values() if isinstance(each, bytes))
    assert "the server does not watch octo/app" in added["warnings"][0]
    assert len(fresh.add()["commands"]) == 1 and fresh.files() == files
    fresh.env |= {"KEYRUN_HOME": str(tmp_path / "a member's"), "KEYRUN_TOKEN": single.token("member")}
    assert fresh.add()["warnings"] == ["KEYRUN_TOKEN is not an admin's, so no health key can be made with it."]
    assert fresh.files() == files
    verify = ["systemd-analyze", "verify", "--recursive-errors=no", fresh.root / "etc/systemd/system" / HEARTBEAT]
    assert subprocess.run(verify).returncode == 0


def test_a_kill_settles_only_its_own_job_and_only_with_a_sign_in_it(site, hub, repo):
    watching = Watching(site, hub)

    def judged(job, kills=1, **changes):
        run = repo.run(job, at=ago(job.wait + job.seconds))
        watching.send("job", job_report(run=run.id, oom_kills=kills, seconds=job.seconds) | changes)
        found = watching.verdict(run)
        return found["verdict"] + "?" * (not found["is_certain"]), found["cause"]

    def ended(said=EXIT_137, log="", **fields):
        return failed(log=log, said=[said], runner="box-1", **{"seconds": 600} | fields)

    certain, unproven = ("machine", "out_of_memory"), ("machine?", "killed")
    assert judged(ended()) == certain
    assert judged(ended(EXIT_1, "gcc: fatal error: Killed signal terminated cc1")) == ("machine?", "out_of_memory")
    went_on = failed(log=pytest_log(), said=[EXIT_137, EXIT_1], runner="box-1")
    assert judged(went_on) == ("code?", "failed")
    assert judged(ended("The self-hosted runner lost communication with the server.")) == certain
    assert judged(ended(EXIT_1)) == judged(ended(log=pytest_log())) == ("machine?", "out_of_memory")
    assert judged(ended(EXIT_1, pytest_log())) == ("code?", "failed")
    assert judged(Job(runner="box-1")) == ("passed", "passed")
    superseded = Job("test", "cancelled", ("Canceling since a higher priority waiting request exists",), runner="box-1")
    assert judged(superseded) == ("canceled", "superseded")
    for other in (
        {"kills": 0},
        {"kills": None},
        {"runner": "box-2"},
        {"attempt": 2},
        {"seconds": 4000},
        {"seconds": 60},
    ):
        assert judged(ended(), **other) == unproven, other

    run = repo.run(ended(EXIT_1, name="first"), ended(name="second", after=610), at=ago(1215))
    watching.send("job", job_report(run=run.id, oom_kills=1, seconds=590, job="second"))
    jobs = site.api("GET", "/actions/verdict", repo=watching.name, run=run.id)["jobs"]
    assert [(j["name"], j["verdict"], j["is_certain"]) for j in jobs] == [
        ("first", "code", True),
        ("second", "machine", True),
    ]
    late = repo.run(ended(name="first"), ended(EXIT_1, name="second", after=610), at=ago(1215))
    watching.send("job", job_report(run=late.id, oom_kills=1, seconds=590, job="first"))  # by a clock that is ahead
    jobs = site.api("GET", "/actions/verdict", repo=watching.name, run=late.id)["jobs"]
    assert [(job["name"], job["cause"]) for job in jobs] == [("second", "failed"), ("first", "killed")]
    stranger = site.token("health", repositories=["another"])
    assert site.api("POST", "/health/job", stranger, 404, job_report())["error"]["code"] == "unknown_repository"


def test_status_shows_machines_and_advises_on_them(single, hub, repo, tmp_path):
    watching = Watching(single, hub)
    for n, host in enumerate(("pc", "pc", "pc-debian")):
        runners = [{"name": f"wsl-{n}", "repo": SLUG}, {"name": "unrelated", "repo": "octo/private"}]
        watching.send("heartbeat", heartbeat(host, "one kernel", runners, f"distribution {n}", "wsl2"))
        repo.run(Job(runner=f"wsl-{n}"))
    watching.send("heartbeat", heartbeat("foreign", "its own", [{"name": "unrelated", "repo": "octo/private"}]))
    watching.send("job", job_report(host="pc-debian", runner="wsl-2", peak_memory=7 * GIB, swapped=50 * MIB))
    status = watching.status(refresh=True)
    (pc,) = status["machines"]
    assert (pc["name"], pc["hosts"], pc["status"], pc["reported_jobs"]) == ("pc", ["pc", "pc-debian"], "reporting", 1)
    assert [each["name"] for each in pc["runners"]] == ["wsl-0", "wsl-1", "wsl-2"] and status["advice"] == []
    costs = single.api("GET", "/actions/costs", repo=watching.name)
    assert [(place["place"], place["jobs"]) for place in costs["places"]] == [("pc", 3)]

    watching.send("job", job_report(job="link", peak_memory=int(7.5 * GIB)))
    for swapped in (0, 600 * MIB):  # the second replaces the first
        watching.send("job", job_report(id="same", swapped=swapped))
    strained = [{"name": "r", "memory_used": 95, "memory_cap": 100, "oom_kills": 2}]
    watching.send("heartbeat", heartbeat("small", "small", strained))
    with single.records() as db:
        db.execute("UPDATE machine_heartbeats SET seen_at = seen_at - 400 WHERE host IN ('small', 'pc', 'pc-debian')")
    watching.send("heartbeat", heartbeat("small", "small", strained, swapped=4 * GIB, disk_free=GIB))
    status = watching.status()
    assert {m["name"]: m["status"] for m in status["machines"]} == {
        "box": "unknown",
        "pc": "silent",
        "small": "reporting",
    }
    on_box, on_small = ([a for a in status["advice"] if a["evidence"]["machine"] == name] for name in ("box", "small"))
    assert codes(on_small) == ["busy_swap", "low_disk", "memory_kills", "memory_near_cap"]
    assert only(on_box, "busy_swap")["evidence"] == {
        "machine": "box",
        "jobs": 2,
        "swapping_jobs": 1,
        "swap_rate": 10 * MIB,
    }
    assert "link took 7.5 GiB of 8 GiB" in only(on_box, "memory_near_cap")["message"]

    for name in ("keyrun-pc-1-0123abcd", "keyrun-fake-1-0123abcd"):
        repo.add_runner(name, name[:-11])
    watching.send("heartbeat", heartbeat("pc", "later", [{"name": "keyrun-pc-1", "repo": SLUG}]))
    shell = Machine(tmp_path, hub, KEYRUN_SERVER=single.url, KEYRUN_TOKEN=single.owner)
    audit = shell.json("runner", "audit", "--repo", SLUG)
    assert [runner["origin"] for runner in audit["runners"]] == ["keyrun", "unconfirmed"]
    watching.send("heartbeat", heartbeat("pc", "elsewhere", installation="another"))
    assert only(watching.status()["advice"], "same_host_name")["evidence"] == {"machine": "pc", "machines": 2}
    text = " ".join(shell.keyrun("runner", "status", "--repo", watching.name).text.split())
    assert "small reporting 4 GiB of 16 GiB 0 B 0.5 on 4 1 GiB" in text and "r 95 B of 100 B 2" in text


@pytest.mark.console
def test_absurd_numbers_are_refused_or_break_no_page(site, hub, repo, tmp_path):
    watching, most = Watching(site, hub), 2**53 - 1
    for wrong in (-1, 2**53, 1e300, 0.5, "many", None, [1]):
        watching.send("heartbeat", heartbeat(memory_total=wrong), 400)
        watching.send("job", job_report(swapped=wrong), 400)
    for spelled in ("NaN", "Infinity", "1e999", "9" * 5000):
        body = str(heartbeat(load=7)).replace("'", '"').replace('"load": 7', f'"load": {spelled}')
        sent = {"content": body, "headers": {"content-type": "application/json"}}
        assert site.request("POST", "/health/heartbeat", watching.key, **sent).status_code == 400
    for wrong in ({"host": "a\0"}, {"host": "x" * 251}, {"runners": [{"name": "r"}] * 201}, {"platform": "dos"}):
        watching.send("heartbeat", heartbeat() | wrong, 400)
    sizes = [name for name in heartbeat()["use"] if name not in ("cores", "load")]
    run = repo.run(failed(said=[EXIT_137], runner=MARKUP), at=ago(65))
    for n, (even, odd) in enumerate([(0, 0), (most, most), (0, most), (most, 0)]):
        use = {name: (even, odd)[position % 2] for position, name in enumerate(sizes)}
        runners = [{"name": MARKUP, "memory_used": even, "memory_cap": odd, "oom_kills": odd}]
        host = (MARKUP, "github-hosted", "x" * 250, "\u202e%s{0}")[n]
        watching.send("heartbeat", heartbeat(host, host, runners, **use, cores=0, load=10**6 * bool(even)))
        figures = {"peak_memory": even, "memory_cap": odd, "oom_kills": odd, "swapped": even, "seconds": 0}
        watching.send("job", job_report(host=host, runner=MARKUP, job=MARKUP, run=run.id, **figures))
    assert len(watching.status(refresh=True)["machines"]) == 4
    shell = Machine(tmp_path, hub, KEYRUN_SERVER=site.url, KEYRUN_TOKEN=site.owner)
    for command in ("status", "compare"):
        assert shell.keyrun("runner", command, "--repo", watching.name).text
    with chromium() as browser, window(browser) as page:
        page.set_viewport_size(PHONE)
        sign_in(page, site, "viewer")
        for path in (f"ci/verdict?run={run.id}&", "ci?"):
            assert page.goto(f"{site.servers[0].url}/{path}repo={watching.name}").status == 200
            assert not page.locator("img").count() and MARKUP in page.inner_text("main")
        assert page.get_by_role("group", name="Machines").locator("tbody tr").count() == 4
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth") and not serious_violations(page)
