"""The insights' operations with no server, in this process, against the GitHub stand-in."""

from keyrun.insights.direct import Direct
from keyrun.insights.settings import checked
from keyrun.insights.values import Asked, Scope
from keyrun.model.observer import Observer
from keyrun.model.plain import plain
from tests.support.github_actions import sha

SLUG = "octo/app"
HEAD = sha("head")


def pytest_log(test="test_sum", said="assert 3 == 4"):
    return f"""============================= test session starts ==============================
collected 2 items

tests/test_app.py .F                                                     [100%]

=================================== FAILURES ===================================
___________________________________ {test} ___________________________________

    def {test}():
>       assert add(1, 2) == 4
E       {said}

/home/runner/work/app/app/tests/test_app.py:7: AssertionError
=========================== short test summary info ============================
FAILED tests/test_app.py::{test} - {said}
========================= 1 failed, 1 passed in 0.03s =========================="""


def login(hub):
    return {"GITHUB_API_URL": hub.api_url, "GH_TOKEN": hub.token}


class User(Observer):
    """Each call is as a new process: it remembers only what is in KEYRUN_HOME."""

    def __init__(self, hub, folder):
        self.hub, self.folder, self.warnings = hub, str(folder), []

    def warning(self, message):
        self.warnings.append(message)

    @property
    def direct(self):
        self.hub.requests.clear()
        return Direct(self.folder, self)

    def status(self, repo=SLUG, *, is_all=False, days=7, refresh=True):
        return plain(self.direct.overview(Scope(repo, is_all, days, refresh), "all", None))

    def compare(self, repo=SLUG, *, is_all=False, days=30):
        return plain(self.direct.costs(Scope(repo, is_all, days, True)))

    def verdict(self, pull=None, run=None):
        found = self.direct.verdict(SLUG, Asked(pull, run and run.id))
        return plain(found) | {"exit": found.exit_status}

    def rerun(self, pull=None, run=None, is_dry=False):
        return plain(self.direct.rerun(SLUG, Asked(pull, run and run.id), is_dry=is_dry))["runs"]

    def save(self, **settings):
        return self.direct.save_settings(checked(settings))

    def calls(self, ending=""):
        """The statuses of those that the last operation made."""
        return [status for _, path, status in self.hub.requests if path.endswith(ending)]


def codes(listed):
    return sorted(each["code"] for each in listed)


def only(listed, code):
    (found,) = (each for each in listed if each["code"] == code)
    return found
