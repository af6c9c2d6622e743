"""The GitHub stand-in's routes for opening, merging and commenting on pull requests."""

import subprocess

from tests.support.github_actions import stamp
from tests.support.github_schemas import Refusal, check, filled, found

PULL_ROUTES = (
    ("POST", r"/pulls", "_new_pull"),
    ("PATCH", r"/pulls/(\d+)", "_update_pull"),
    ("PUT", r"/pulls/(\d+)/merge", "_merge_pull"),
    ("GET", r"/commits/(\w+)/pulls", "_pulls_of_commit"),
    ("GET", r"/issues/(\d+)/events", "_list_events"),
    ("POST", r"/issues/(\d+)/comments", "_new_comment"),
    ("GET", r"/issues/(\d+)/comments", "_list_comments"),
)


class PullsApi:
    def squash(self, slug, number):
        with self._lock:
            repository = self.repositories[slug]
            repository.follow_branches()
            pull, who = repository.pulls[number], ("-c", "user.name=GitHub", "-c", "user.email=a@example.invalid")
            tree = repository.git("merge-tree", "--write-tree", pull.target, pull.head).strip()
            message = f"{pull.title} (#{number})"
            pull.merged_as = repository.git(*who, "commit-tree", "-p", pull.target, "-m", message, tree).strip()
            repository.git("update-ref", f"refs/heads/{pull.target}", pull.merged_as)
            pull.is_open = False
            return pull.merged_as

    def _about_merging(self, repository, pull):
        about = {"title": pull.title, "body": pull.body, "html_url": f"{self.url}/{repository.slug}/pull/{pull.number}"}
        return about | {"merged_at": pull.merged_as and stamp(0)}

    def _new_pull(self, request, repository):
        wanted = check("ReposOwnerRepoPullsPostBody", request.body)
        if any(pull.is_open and pull.source == f"refs/heads/{wanted['head']}" for pull in repository.pulls.values()):
            raise Refusal(422, "A pull request already exists")
        is_app = request.caller.kind == "installation"
        author = "keyrun[bot]" if is_app else "keeper"
        pull = repository.pulls[self.open_pull(repository.slug, wanted["head"], wanted["base"], author, is_app)]
        pull.title, pull.body = wanted["title"], wanted["body"]
        return 201, check("PullRequest", self._pull("PullRequest", repository, pull)), {}

    def _update_pull(self, request, repository, number):
        pull = found(repository.pulls.get(int(number)))
        pull.is_open = check("ReposOwnerRepoPullsPullNumberPatchBody", request.body)["state"] == "open"
        return 200, check("PullRequest", self._pull("PullRequest", repository, pull)), {}

    def _merge_pull(self, request, repository, number):
        repository.follow_branches()
        pull = found(repository.pulls.get(int(number)))
        if check("ReposOwnerRepoPullsPullNumberMergePutBody", request.body)["sha"] != pull.head:
            raise Refusal(409, "Head branch was modified. Review and try the merge again.")
        try:
            commit = pull.is_open and self.squash(repository.slug, pull.number)
        except subprocess.CalledProcessError:
            commit = None
        if not commit:
            raise Refusal(405, "Pull Request is not mergeable")
        return 200, check("PullRequestMergeResult", {"sha": commit, "merged": True, "message": "Merged"}), {}

    def _pulls_of_commit(self, request, repository, commit):
        pulls, model = [pull for pull in repository.pulls.values() if pull.merged_as == commit], "PullRequestSimple"
        return self._page(request, pulls, model, lambda pull: self._pull(model, repository, pull))

    def _list_events(self, request, repository, number):
        commit, model = found(repository.pulls.get(int(number))).merged_as, "IssueEvent"
        events = [("closed", None), ("merged", commit)] if commit else []
        return self._page(request, events, model, lambda each: filled(model, event=each[0], commit_id=each[1]))

    def _new_comment(self, request, repository, number):
        body = check("ReposOwnerRepoIssuesIssueNumberCommentsPostBody", request.body)["body"]
        assert len(body) <= 65536, "GitHub refuses this comment"
        found(repository.pulls.get(int(number))).comments.append(body)
        return 201, check("IssueComment", filled("IssueComment", body=body)), {}

    def _list_comments(self, request, repository, number):
        comments = found(repository.pulls.get(int(number))).comments
        return self._page(request, comments, "IssueComment", lambda body: filled("IssueComment", body=body))
