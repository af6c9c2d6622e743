"""The forge clients, against real Gitea, the GitHub stand-in, and a server that answers as it is told."""

import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from keyrun.ci import reporting
from keyrun.ci.home import Home
from keyrun.ci.hub import Hub
from keyrun.forge import github_app, webhooks
from keyrun.forge.api import MAX_REMEMBERED, Api
from keyrun.forge.clients import Located, locate, open_forge
from keyrun.forge.credentials import Token
from keyrun.forge.limits import GITHUB_QUOTAS, Limiter
from keyrun.forge.protocol import Annotation, Event, ForgeError, PullRequest, Report
from tests.support.gitea import gitea
from tests.support.github import github
from tests.support.github_schemas import check
from tests.support.repo import clean_env
from tests.support.scripted import scripted
from tests.support.services import free_port

SLUG = "acme/shop"
NOT_PASSED = ("queued", "running", "held", "failed", "error", "canceled")


class Clone:
    def __init__(self, folder):
        self.folder = folder
        self.env = clean_env(folder) | {"GIT_ALLOW_PROTOCOL": "file:http", "GIT_TERMINAL_PROMPT": "0"}
        folder.mkdir()
        self.git("init", "--initial-branch=main")

    def git(self, *arguments):
        options = {"cwd": self.folder, "env": self.env, "capture_output": True, "text": True, "check": True}
        return subprocess.run(["git", *arguments], **options).stdout.strip()

    def push(self, remote, ref, *options):
        """A new commit, on top of the last."""
        (self.folder / "file").write_text(uuid.uuid4().hex)
        self.git("add", "file")
        self.git("commit", "--message=Change")
        self.git("push", *options, remote, f"HEAD:{ref if ref.startswith('refs/') else f'refs/heads/{ref}'}")
        return self.git("rev-parse", "HEAD")


def failure(code, call, *arguments, **options):
    with pytest.raises(ForgeError) as raised:
        call(*arguments, **options)
    assert raised.value.code == code, raised.value.message
    return raised.value


def with_login(url, forge):
    return url.replace("://", "://{}:{}@".format(*forge.git_credentials()))


@pytest.fixture
def clone(tmp_path):
    return Clone(tmp_path / "clone")


@pytest.fixture
def opened():
    with ExitStack() as stack:
        yield lambda *place, **access: stack.enter_context(closing(open_forge(*place, **access)))


@pytest.fixture
def secret():
    """Limits are kept by credential, so each test has its own."""
    return uuid.uuid4().hex


@pytest.fixture
def hub(tmp_path, clone):
    with github(tmp_path / "github") as server:
        server.bare = server.new_repository(SLUG)
        server.head = clone.push(server.bare, "main")
        yield server


@pytest.fixture
def app(hub):
    created = github_app.convert(github_app.api_url_of(hub.url), hub.manifest_code())
    return github_app.App(hub.api_url, created.app_id, created.private_key)


@pytest.fixture
def as_app(hub, app, opened):
    return opened("github", hub.api_url, SLUG, app=app)


@pytest.fixture
def as_user(hub, opened):
    return opened("github", hub.api_url, SLUG, token=hub.token)


class Project:
    def __init__(self, server, clone, opened):
        self.name = f"r{uuid.uuid4().hex[:8]}"
        self.path = f"/repos/alice/{self.name}"
        self.url = server.new_repository(self.name)
        self.remote = server.push_url("alice", "alice", self.name)
        self.forge = opened(*locate(self.url, "gitea", may_probe=False), token=server.user("alice"))
        clone.push(self.remote, "main")


@pytest.fixture
def project(gitea_server, clone, opened):
    return Project(gitea_server, clone, opened)


@pytest.mark.parametrize(
    ("url", "kind", "expected"),
    [
        ("https://github.com/o/r", None, ("github", "https://api.github.com", "o/r")),
        ("https://me:pw@WWW.GitHub.com:443/o/r.js.git/", None, ("github", "https://api.github.com", "o/r.js")),
        ("git@github.com:o/r.git", None, ("github", "https://api.github.com", "o/r")),
        ("ssh://git@ssh.github.com:443/o/r.git", "github", ("github", "https://api.github.com", "o/r")),
        ("acme@acme.ghe.com:o/r.git", None, ("github", "https://api.acme.ghe.com", "o/r")),
        ("https://git.test/o/r.git", "github", ("github", "https://git.test/api/v3", "o/r")),
        ("http://me:pw@git.test:3000/a/b/o/r.git", "gitea", ("gitea", "http://git.test:3000/a/b/api/v1", "o/r")),
        ("ssh://git@[::1]:2222/o/r", "forgejo", ("forgejo", "https://[::1]/api/v1", "o/r")),
        ("https://git.test/o/r.git", None, None),
        ("https://github.com.git.test/o/r", None, None),
        ("https://github.com@git.test/o/r", None, None),
        ("https://github.com/o/r/pull/1", None, None),
        ("https://git.test/o/..", "gitea", None),
        ("https://git.test:x/o/r", "gitea", None),
        ("git@git.test:/srv/git/r.git", "gitea", None),
        ("/srv/r.git", "gitea", None),
        ("file:///srv/r.git", "gitea", None),
    ],
)
def test_a_clone_url_leads_to_the_api(url, kind, expected):
    assert locate(url, kind, may_probe=False) == expected


def test_a_host_is_asked_what_it_is_only_with_leave(hub, gitea_server):
    assert locate(f"{hub.url}/o/r.git", None, may_probe=False) is None and not hub.requests
    assert locate(f"{hub.url}/o/r.git", None, may_probe=True) == Located("github", hub.api_url, "o/r")
    assert locate(f"{gitea_server.url}/o/r", None, may_probe=True) == ("gitea", f"{gitea_server.url}/api/v1", "o/r")
    assert locate(f"http://127.0.0.1:{free_port()}/o/r", None, may_probe=True) is None


def test_gitea_is_recognized_when_it_wants_a_sign_in(tmp_path):
    with gitea(tmp_path, "[service]\nREQUIRE_SIGNIN_VIEW = true\n") as server:
        assert locate(f"{server.url}/o/r", None, may_probe=True).kind == "gitea"


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        ((200, {}, {"version": "15.0.0"}), "forgejo"),
        ((401, {"x-github-enterprise-version": "3.21.0"}, {"message": "Must authenticate"}), "github"),
        ((401, {}, {"message": "Unauthorized"}), None),
        ((200, {}, b"<html>"), None),
    ],
)
def test_probes_send_no_credential_and_need_evidence(answer, kind):
    with scripted(answer) as server:
        found = locate(server.url.replace("://", "://me:pw@") + "/o/r", None, may_probe=True)
    assert (found and found.kind) == kind
    assert not any("authorization" in headers for _, headers, _ in server.received.queue)


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ((502, {}, b"<html>"), "forge_unavailable"),
        ((200, {}, b"<html>"), "forge_unavailable"),
        ((200, {}, {"message": "hello"}), "forge_unavailable"),
        ((200, {}, [{"number": "1"}]), "forge_unavailable"),
        ((200, {"content-length": "99"}, b"["), "forge_unavailable"),
        ((200, {"content-encoding": "gzip"}, b"[]"), "forge_unavailable"),
        ((200, {"link": '<?page=2>; rel="next"'}, []), "forge_unavailable"),
        ((200, {"link": '<http://127.0.0.1:x/>; rel="next"'}, []), "forge_unavailable"),
        ((301, {"location": "/again"}, b""), "forge_refused"),
        ((304, {}, b""), "forge_refused"),
        ((403, {"x-ratelimit-remaining": "9", "x-ratelimit-reset": "1"}, [1]), "forge_refused"),
        ((429, {"retry-after": "9" * 5000}, b""), "forge_rate_limited"),
    ],
)
@pytest.mark.parametrize("kind", ["github", "gitea"])
def test_bad_answers_are_forge_errors(opened, secret, kind, answer, code):
    with scripted(answer) as server:
        failure(code, opened(kind, server.url, SLUG, token=secret).open_pull_requests)


def test_no_message_holds_a_credential(opened, secret):
    with scripted((401, {}, {"message": f"{secret} is\x1b[0m not known"})) as server:
        forge = opened("gitea", server.url, SLUG, token=secret)
        assert failure("forge_refused", forge.open_pull_requests).message.endswith("401: *** is not known")
    assert secret not in failure("forge_unavailable", forge.open_pull_requests).message
    assert secret not in failure("forge_refused", opened, "gitea", server.url, SLUG, token=f"{secret}\n").message
    assert secret not in repr(github_app.App(server.url, 1, secret))


def test_links_and_redirects_take_no_credential_to_another_origin(opened, secret):
    with scripted((200, {}, [])) as other:
        link = {"link": f'<{other.url}/pulls?page=2>; rel="next"'}
        answers = (200, link, []), (301, {"location": "/renamed"}, b""), (200, {}, [])
        with scripted(*answers, (307, {"location": other.url}, b"")) as server:
            forge = opened("github", server.url, SLUG, token=secret)
            assert forge.open_pull_requests() == []
            assert "another address" in failure("forge_refused", forge.open_pull_requests).hint
        assert [path for path, *_ in server.received.queue][1:3] == [f"/repos/{SLUG}/pulls?page=2", "/renamed"]
        failure("forge_refused", opened, "github", other.url, SLUG, app=github_app.App(server.url, 1, "key"))
        assert other.received.empty()


def test_only_so_many_answers_are_remembered(secret):
    with scripted((200, {"etag": '"1"'}, 1)) as server, closing(Api(server.url, Token("", None))) as api:
        for number in (*range(MAX_REMEMBERED + 1), 1, 0):
            api.get(f"/{number}", str, needs="")
    assert [headers.get("if-none-match") for _, headers, _ in server.received.queue][-2:] == ['"1"', None]


@pytest.mark.parametrize(
    ("headers", "least", "most"),
    [
        ({"retry-after": "700", "x-ratelimit-reset": "SOON"}, 700, 700),
        ({"x-ratelimit-remaining": "0", "x-ratelimit-reset": "SOON"}, 1000, 2000),
        ({"x-ratelimit-remaining": "5", "x-ratelimit-reset": "SOON"}, 60, 60),
        ({}, 60, 60),
    ],
)
def test_a_rate_limit_stops_every_use_of_the_credential(hub, as_user, opened, headers, least, most):
    hub.rate_limit = {name: value.replace("SOON", str(int(time.time()) + 2000)) for name, value in headers.items()}
    assert least <= failure("forge_rate_limited", as_user.open_pull_requests).retry_after_s <= most
    hub.rate_limit = None
    neighbour = opened("github", hub.api_url, "acme/other", token=hub.token)
    assert 0 < failure("forge_rate_limited", neighbour.pull_request, 1).retry_after_s <= most
    assert len(hub.requests) == 1


@pytest.mark.parametrize(("reset", "left", "seconds"), [("1", "0", 1), ("1", "9", 60), ("99999999999", "0", 3600)])
def test_buildkite_and_gitlab_say_in_their_own_ways_how_long_to_wait(opened, secret, reset, left, seconds):
    with scripted((429, {"ratelimit-reset": reset, "ratelimit-remaining": left}, {})) as server:
        forge = opened("github", server.url, SLUG, token=secret)
        assert failure("forge_rate_limited", forge.pull_request, 1).retry_after_s == seconds


def test_a_limit_that_names_no_time_is_waited_for_ever_longer_while_it_lasts():
    now, waits = 0, []
    limiter = Limiter((), lambda: now)
    for quiet_s in (0, 0, 0, 0, 0, 61, 0):
        waits.append(limiter.back_off())
        assert limiter.back_off() == waits[-1]
        now += waits[-1] + quiet_s
    assert waits == [60, 120, 240, 480, 960, 960, 60]


@pytest.mark.parametrize(
    "body",
    [
        {"message": "Validation Failed", "errors": [{"resource": "PullRequest", "message": "the reason"}]},
        {"message": "Validation Failed", "errors": ["the reason"]},
        {"message": {"description": ["the reason"]}},
        {"error": "insufficient_scope", "error_description": "the reason"},
    ],
)
def test_a_refusal_gives_the_forges_reason(opened, secret, body):
    with scripted((422, {}, body)) as server:
        forge = opened("github", server.url, SLUG, token=secret)
        assert "the reason" in failure("forge_refused", forge.pull_request, 1).message


def test_numbered_pages_are_read_once_each_though_they_have_links():
    pages = (200, {"link": '</?limit=1&page=2>; rel="next"'}, [1]), (200, {}, [2]), (200, {}, [])
    with scripted(*pages) as server, closing(Api(server.url, Token("", None))) as api:
        assert api.numbered_pages("/?limit=1", int, needs="") == [1, 2]
    assert [path[-1] for path, _, _ in server.received.queue] == ["1", "2", "3"]


def test_limits_pass_with_time():
    now = 0
    limiter = Limiter(GITHUB_QUOTAS, lambda: now)
    limiter.pause(5)
    assert failure("forge_rate_limited", limiter.admit, "GET").retry_after_s == 5
    sent = []
    now = 5
    while len(sent) < 1100:
        try:
            limiter.admit("POST")
            sent.append(now)
        except ForgeError as error:
            limiter.admit("GET")
            now += error.retry_after_s
    assert (sent[79], sent[80], sent[499], sent[500], sent[1000]) == (5, 65, 365, 3605, 7205)
    assert github_app.quotas_of("https://api.github.com") and not github_app.quotas_of("https://git.test/api/v3")


def test_github_pull_requests(hub, as_app, clone):
    clone.push(hub.bare, "fix/it")
    forked = clone.push(hub.bare, "refs/forks/main")
    hub.open_pull(SLUG, "fix/it", author="helper[bot]", bot=True)
    hub.open_pull(SLUG, "refs/forks/main", author="bob", fork=True)
    head = clone.push(hub.bare, "fix/it")
    ours = PullRequest(1, True, head, "fix/it", "main", False, "helper[bot]", True)
    theirs = PullRequest(2, True, forked, "main", "main", True, "bob", False)
    assert as_app.open_pull_requests() == [ours, theirs]
    hub.close_pull(SLUG, 1)
    hub.repositories[SLUG].pulls[2].is_source_deleted = True
    assert as_app.open_pull_requests() == [theirs]
    assert [as_app.pull_request(number) for number in (1, 2, 3)] == [ours._replace(is_open=False), theirs, None]


def test_polling_pages_and_costs_nothing_while_nothing_changes(hub, as_user):
    for _ in range(100):
        hub.open_pull(SLUG, "main")
    assert len(as_user.open_pull_requests()) == 100
    hub.open_pull(SLUG, "main")  # the first page is as it was
    assert len(as_user.open_pull_requests()) == 101
    hub.requests.clear()
    assert [pull.number for pull in as_user.open_pull_requests()] == list(range(1, 102))
    assert [status for *_, status in hub.requests] == [304, 304]


def test_git_takes_the_credentials(hub, as_app, as_user, clone, tmp_path):
    url = f"{hub.url}/{SLUG}.git"
    clone.push(hub.bare, "topic")
    hub.open_pull(SLUG, "topic")
    head = clone.push(with_login(url, as_user), "topic")
    other = Clone(tmp_path / "other")
    other.git("fetch", with_login(url, as_app), "refs/pull/1/head")
    assert other.git("rev-parse", "FETCH_HEAD") == head
    hub.new_repository("acme/other")
    for refused in (url, with_login(f"{hub.url}/acme/other.git", as_app)):
        with pytest.raises(subprocess.CalledProcessError):
            other.git("ls-remote", refused)


def test_a_token_posts_statuses(hub, as_user):
    for state in (*NOT_PASSED, "passed"):
        as_user.post(hub.head, Report(state, state, "\x1b[31m💥 a\nb " + "é" * 200, url="https://ci.test/1"), None)
    statuses = hub.statuses(SLUG, hub.head)
    assert [name for name, status in statuses.items() if status["state"] == "success"] == ["passed"]
    assert statuses["failed"]["description"] == "? a b " + "é" * 133 + "…"
    for last in "ab":
        as_user.post(hub.head, Report("x" * 300 + last, "passed", ""), None)
    assert len(hub.statuses(SLUG, hub.head)) == len(statuses) + 2
    failure("forge_refused", as_user.post, "0" * 40, Report("c", "passed", ""), None)


def test_only_a_pass_satisfies_branch_protection(hub, as_app):
    for state in (*NOT_PASSED, "passed"):
        as_app.post(hub.head, Report(state, state, ""), None)
    runs = hub.check_runs(SLUG, hub.head)
    assert [name for name, run in runs.items() if run["conclusion"] in ("success", "neutral", "skipped")] == ["passed"]
    assert [name for name, run in runs.items() if run["status"] != "completed"] == ["queued", "running", "held"]


def test_a_check_run_is_updated_until_it_completes_and_shows_each_annotation_once(hub, as_app):
    notes = [Annotation("a.py", line, "test_a", f"failed at {line}\n") for line in range(1, 171)]
    first = as_app.post(hub.head, Report("c", "queued", "Queued"), None)
    for _ in range(2):
        assert as_app.post(hub.head, Report("c", "running", "Running", annotations=notes[60:]), first) == first
    assert as_app.post(hub.head, Report("c", "failed", "Failed", "**no**", "https://ci.test/1", notes), first) == first
    run = hub.check_runs(SLUG, hub.head)["c"]
    assert sorted(note["start_line"] for note in run["annotations"]) == list(range(1, 171))
    assert (run["conclusion"], run["output"]) == ("failure", {"title": "Failed", "summary": "**no**"})
    second = as_app.post(hub.head, Report("c", "running", "Again"), first)
    run = hub.check_runs(SLUG, hub.head)["c"]
    assert second != first and (run["status"], run["annotations"]) == ("in_progress", [])
    for stale in ("999999", "../pulls", second):
        assert as_app.post(hub.head, Report("d", "running", ""), stale) != stale


def test_a_post_that_arrives_after_a_newer_one_is_put_right(hub, as_app, tmp_path, monkeypatch):
    monkeypatch.setenv("KEYRUN_HOME", str(tmp_path / "home"))
    hub.posts_may_cross, answer = True, hub.answer

    def post(state):
        receipt = server.db.value("SELECT receipt FROM reports")
        reporting._post(server, as_app, ("shop", hub.head, "c"), Report("c", state, ""), state, receipt)

    def overtaken(method, *request):
        if method == "PATCH":
            hub.answer = answer
            post("failed")
        return answer(method, *request)

    with Hub(Home()) as server:
        post("running")
        hub.answer = overtaken
        post("passed")
        assert hub.check_runs(SLUG, hub.head)["c"]["conclusion"] == "success"
        assert server.db.column("SELECT digest FROM reports") == ["unknown"]
        assert server.db.execute("SELECT kind, subject FROM wakes") == [("report", f"shop {hub.head}")]
        post("failed")
    assert hub.check_runs(SLUG, hub.head)["c"]["conclusion"] == "failure"


def test_anything_that_a_task_printed_fits_a_check_run(hub, as_app):
    noise = "\0\udc80💥" * 30_000
    notes = [Annotation("a.py", 0, noise, noise), Annotation("b.py", 2, "", ""), Annotation("", 1, "t", "m")]
    notes += [Annotation("c.py", line, "t", "m") for line in range(2000)]
    as_app.post(hub.head, Report("c", "failed", noise, noise, annotations=notes), None)
    shown = hub.check_runs(SLUG, hub.head)["c"]["annotations"]
    assert len(shown) == 500 and [note["path"] for note in shown[:3]] == ["a.py", "b.py", "c.py"]


def test_installation_tokens_are_kept_until_they_near_their_end_or_are_revoked(hub, as_app):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: as_app.git_credentials(), range(8)))) == 1
    hub.installation_tokens.clear()
    hub.token_life_s = 300
    assert as_app.open_pull_requests() == []
    assert as_app.git_credentials() != as_app.git_credentials()


def test_an_app_that_cannot_act_says_why(hub, app, as_app, opened):
    for wrong, hint in ((app._replace(app_id=999), "clock"), (app._replace(private_key="key"), ".pem")):
        assert hint in failure("forge_refused", opened("github", hub.api_url, SLUG, app=wrong).git_credentials).hint
    hub.repositories[SLUG].has_app = False
    assert f"Install the App on {SLUG}" in failure("forge_refused", as_app.pull_request, 1).hint


def test_one_click_set_up(hub):
    manifest = github_app.manifest("keyrun", "https://ci.test/")
    assert manifest["hook_attributes"]["url"] == "https://ci.test/api/v1/hooks/github"
    assert manifest["redirect_url"] == "https://ci.test/api/v1/github/app/callback"
    permissions = check("AppPermissions", manifest["default_permissions"])
    written = [name for name, level in permissions.items() if level != "read"]
    assert written == ["actions", "checks", "contents", "pull_requests"]
    assert github_app.creation_url("https://git.test/", None, "a b") == "https://git.test/settings/apps/new?state=a+b"
    assert "/organizations/acme/settings/apps/new?" in github_app.creation_url(hub.url, "acme", "s")
    code = hub.manifest_code()
    assert github_app.convert(hub.api_url, code).webhook_secret
    for bad in (code, "../meta"):
        assert bad not in failure("forge_refused", github_app.convert, hub.api_url, bad).message


def test_a_github_webhook_is_added_once(hub, as_user, as_app):
    as_app.ensure_webhook("https://ci.test/app", "secret")
    for secret in ("old", "new"):
        as_user.ensure_webhook("https://ci.test/hook", secret)
    assert [hook["config"]["secret"] for hook in hub.repositories[SLUG].hooks.values()] == ["new"]
    with scripted((202, {}, b"")) as server:
        assert hub.deliver(server.url, "new", "ping", {}) == 202
    _, headers, body = server.received.get()
    assert webhooks.is_signed("new", body, headers) and webhooks.parse(body, headers) is None


def test_gitea_pull_requests(gitea_server, project, clone):
    api, name = gitea_server.api, project.name
    gitea_server.user("bob")
    api("PUT", f"{project.path}/collaborators/bob", permission="read")
    api("POST", f"{project.path}/forks", user="bob", name=name)
    head = clone.push(project.remote, "fix/it")
    api("POST", f"{project.path}/pulls", head="fix/it", base="main", title="Ours")
    forked = clone.push(gitea_server.push_url("bob", "bob", name), "idea")
    api("POST", f"{project.path}/pulls", user="bob", head="bob:idea", base="main", title="Theirs")
    agit = clone.push(gitea_server.push_url("bob", "alice", name), "refs/for/main/topic")
    pulls = sorted(project.forge.open_pull_requests())
    assert pulls == [
        PullRequest(1, True, head, "fix/it", "main", False, "alice", False),
        PullRequest(2, True, forked, "idea", "main", True, "bob", False),
        PullRequest(3, True, agit, "refs/pull/3/head", "main", True, "bob", False),
    ]
    assert [project.forge.pull_request(number) for number in (1, 2, 3, 4)] == [*pulls, None]
    with closing(Api(f"{gitea_server.url}/api/v1", Token("", gitea_server.user("alice")))) as paged:
        assert sorted(paged.pages(f"{project.path}/pulls?limit=2", lambda pull: pull["number"], needs="")) == [1, 2, 3]
    api("PATCH", f"{project.path}/pulls/1", state="closed")
    api("DELETE", f"{project.path}/branches/fix/it")
    api("DELETE", f"/repos/bob/{name}", user="bob")
    assert project.forge.pull_request(1) == pulls[0]._replace(is_open=False)
    assert project.forge.pull_request(2).is_fork
    assert 1 not in [pull.number for pull in project.forge.open_pull_requests()]
    assert agit in clone.git("ls-remote", with_login(project.url, project.forge), "refs/pull/3/head")


def test_gitea_merges_only_after_a_pass(gitea_server, project, clone):
    api = gitea_server.api
    head = clone.push(project.remote, "topic")
    api("POST", f"{project.path}/pulls", head="topic", base="main", title="Change")
    rule = {"rule_name": "main", "enable_status_check": True, "status_check_contexts": ["keyrun"]}
    api("POST", f"{project.path}/branch_protections", **rule)

    def refusal():
        return api("POST", f"{project.path}/pulls/1/merge", status=405, Do="merge")["message"]

    while "try again later" in refusal():  # it looks for conflicts in the background
        time.sleep(0.05)
    for state in NOT_PASSED:
        project.forge.post(head, Report("keyrun", "passed", "Passed"), None)
        project.forge.post(head, Report("keyrun", state, "\0💥" * 500, url="https://ci.test/1"), None)
        assert "status checks" in refusal()
    project.forge.post(head, Report("keyrun", "passed", "Passed"), None)
    api("POST", f"{project.path}/pulls/1/merge", Do="merge")


def test_gitea_refusals_name_the_remedy(gitea_server, project, opened, secret):
    place = locate(project.url, "gitea", may_probe=False)
    assert "new one" in failure("forge_refused", opened(*place, token=secret).open_pull_requests).hint
    stranger = opened(*place, token=gitea_server.user("carol"))
    assert "admin" in failure("forge_refused", stranger.ensure_webhook, gitea_server.url, "s").hint


def test_gitea_delivers_signed_events_to_one_hook(gitea_server, project, clone):
    def arrives(expected):
        while True:
            _, headers, body = server.received.get(timeout=120)
            if webhooks.parse(body, headers) == expected:
                assert webhooks.is_signed("new", body, headers) and not webhooks.is_signed("old", body, headers)
                return

    origin = f"alice/{project.name}", "alice", False
    with scripted((200, {}, b"")) as server:
        for number in range(50):  # so that ours is on the second page
            other = {"url": f"{server.url}/{number}", "content_type": "json"}
            gitea_server.api("POST", f"{project.path}/hooks", type="gitea", active=False, config=other)
        for secret in ("old", "new"):
            project.forge.ensure_webhook(server.url, secret)
        assert len(gitea_server.api("GET", f"{project.path}/hooks?page=2&limit=50")) == 1
        head = clone.push(project.remote, "topic")
        arrives(Event("push", *origin, "refs/heads/topic", head))
        gitea_server.api("POST", f"{project.path}/pulls", head="topic", base="main", title="Change")
        arrives(Event("pull_request", *origin, None, head, 1))
        head = clone.push(project.remote, "topic")
        arrives(Event("pull_request", *origin, None, head, 1))
        clone.git("push", project.remote, ":topic")
        arrives(Event("push", *origin, "refs/heads/topic", None))
