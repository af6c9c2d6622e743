"""A repository on the GitHub stand-in that a real keyrun server watches."""

from urllib.parse import parse_qs, urlsplit

from tests.support.repo import wait_until

DEFINITIONS = """
    task(name = "test", kind = "test", run = "bash t.sh", inputs = ["t.sh"])
    check("pr", tasks = tests(), required_on = ["main"])
    check("merged", tasks = tasks(), post_merge = True)
"""
GOOD, BAD = {"t.sh": "true\n"}, {"t.sh": "true\nmissspelt\n"}


def install_app(site, hub):
    """Returns the secret of its webhooks."""
    link = site.api("POST", "/github/app", body={"url": hub.url})["url"]
    state = parse_qs(urlsplit(link).query)["state"][0]
    assert site.request("GET", "/github/app/new", params={"state": state}).status_code == 200
    made = site.request("GET", "/github/app/callback", params={"state": state, "code": hub.manifest_code()})
    assert made.status_code == 303, made.text
    return hub.webhook_secret


class OnGitHub:
    """With `app_secret`, the site's App acts for it. Otherwise a token does."""

    def __init__(self, site, hub, folder, starlark=DEFINITIONS, files=GOOD, *, app_secret=None, slug=None, **settings):
        self.site, self.hub, self.project = site, hub, site.project(folder, starlark, files)
        self.slug = slug or f"octo/{self.project.name}"
        path = hub.new_repository(self.slug)
        self.project.watch(
            f"{hub.url}/{self.slug}.git", path, **settings | ({} if app_secret else {"token": hub.token})
        )
        self.secret = app_secret or self.project.added["webhook_secret"]
        self.hook = "/hooks/github" if app_secret else f"/hooks/repos/{self.project.name}"
        wait_until(lambda: site.request("GET", "/tests", params={"repo": self.project.name}).is_success, pause_s=0.1)

    def deliver(self, event, payload, secret=None):
        return self.hub.deliver(f"{self.site.url}/api/v1{self.hook}", secret or self.secret, event, payload)

    def announce(self, event, **payload):
        origin = {"repository": {"full_name": self.slug}, "sender": {"login": "alice", "type": "User"}}
        assert self.deliver(event, origin | payload) == 200

    def announce_push(self, branch, commit):
        self.announce("push", ref=f"refs/heads/{branch}", after=commit)

    def announce_pull(self, number, action="opened"):
        self.announce("pull_request", action=action, pull_request={"number": number})

    def open(self, branch, files, *, fork=False, announce=True, **options):
        """Returns the commit and the number."""
        ref = f"refs/{'forks' if fork else 'heads'}/{branch}"
        self.project.git("checkout", "-q", "-B", branch, "main")
        commit = self.project.write(files).commit()
        self.project.git("push", "-q", "origin", f"HEAD:{ref}")
        number = self.hub.open_pull(self.slug, ref, fork=fork, **options)
        if announce:
            self.announce_pull(number)
        return commit, number

    def check_run(self, commit, name, **fields):
        def found():
            run = self.hub.check_runs(self.slug, commit).get(name, {})
            return fields.items() <= (run | run.get("output", {})).items() and run

        return self._awaited(found, self.hub.check_runs, commit)

    def status(self, commit, context, state, saying=""):
        def found():
            status = self.hub.statuses(self.slug, commit).get(context, {})
            return status.get("state") == state and saying in status["description"] and status

        return self._awaited(found, self.hub.statuses, commit)

    def _awaited(self, found, posted, commit):
        try:
            return wait_until(found)
        except AssertionError:
            raise AssertionError((posted(self.slug, commit), self.project.runs())) from None
