"""A repository on a real Gitea that a real keyrun server watches."""

from tests.support.repo import wait_until

DEFINITIONS = """
    build = task(name = "build", run = "mkdir out; sort a.txt > out/a", inputs = ["a.txt"], outputs = ["out"])
    task(name = "test-a", kind = "test", run = "grep good out/a", deps = [build])
    task(name = "test-b", kind = "test", run = "grep good b.txt", inputs = ["b.txt"])
    task(name = "test-c", kind = "test", run = "grep good c.txt", inputs = ["c.txt"])
    check("pr", tasks = tests(), required_on = ["main"])
    check("merged", tasks = tasks(), post_merge = True)
"""
FILES = {"a.txt": "good\n", "b.txt": "good\n", "c.txt": "good\n"}


class Hosted:
    def __init__(self, site, gitea, folder, starlark=DEFINITIONS, files=FILES, through=None, **settings):
        self.gitea, self.project = gitea, site.project(folder, starlark, files)
        name = self.project.name
        self.path = f"/repos/alice/{name}"
        url = gitea.new_repository(name).replace(gitea.url, through or gitea.url)
        self.project.watch(url, gitea.push_url("alice", "alice", name), token=gitea.user("alice"), **settings)
        rule = {"rule_name": "main", "enable_status_check": True, "status_check_contexts": ["keyrun/verdict"]}
        gitea.api("POST", f"{self.path}/branch_protections", enable_push=True, **rule)
        self.first = self.project.verdict()

    def open(self, head, base="main", user="alice"):
        return self.gitea.api("POST", f"{self.path}/pulls", user, head=head, base=base, title=head)["number"]

    def open_from_fork(self, user, files):
        project = self.project
        self.gitea.user(user)
        self.gitea.api("PUT", f"{self.path}/collaborators/{user}", permission="read")
        self.gitea.api("POST", f"{self.path}/forks", user, name=project.name)
        project.git("checkout", "-q", "--detach", "main")
        commit = project.write(files | {"by": user}).commit()
        project.git("push", "-q", self.gitea.push_url(user, user, project.name), "HEAD:refs/heads/idea")
        return commit, self.open(f"{user}:idea", user=user)

    def statuses(self, commit):
        return {
            each["context"]: each
            for each in self.gitea.api("GET", f"{self.path}/commits/{commit}/status")["statuses"] or ()
        }

    def status(self, commit, context, state, saying=""):
        def found():
            status = self.statuses(commit).get(context, {})
            return status.get("status") == state and saying in status["description"] and status

        return wait_until(found, pause_s=0.1)

    def try_merge(self, number):
        """Gitea also answers 405 while it is still looking for conflicts."""

        def answer():
            response = self.gitea.request("POST", f"{self.path}/pulls/{number}/merge", Do="merge")
            return "try again" not in response.text and response

        return wait_until(answer, pause_s=0.2)

    def merge(self, number):
        assert self.try_merge(number).status_code == 200
        self.project.git("fetch", "-q", "origin")
        return self.project.git("rev-parse", "origin/main")

    def land(self, branch, files, user="alice"):
        """Opens a pull request, and merges it once it has passed. Returns its number and the merge."""
        commit = self.project.push(branch, files, f"Change {branch}", "origin/main")
        number = self.open(branch, user=user)
        self.status(commit, "keyrun/verdict", "success")
        return number, self.merge(number)

    def pulls(self):
        """In any state, the oldest first."""
        return sorted(self.gitea.api("GET", f"{self.path}/pulls?state=all&limit=50"), key=lambda pull: pull["number"])

    def comments(self):
        listed = self.gitea.api("GET", f"{self.path}/issues/comments")
        return [(int(each["pull_request_url"].rpartition("/")[2]), each["body"]) for each in listed]
