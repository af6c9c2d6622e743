"""From a system's name to its client."""

from functools import lru_cache

from keyrun.forge.gitea import Gitea
from keyrun.forge.github import GitHub
from keyrun.forge.github_app import App
from keyrun.forge.queues.buildkite import BuildkiteQueue
from keyrun.forge.queues.forgejo import ForgejoQueue
from keyrun.forge.queues.gitea import GiteaQueue
from keyrun.forge.queues.github import GitHubQueue
from keyrun.forge.queues.gitlab import GitLabQueue
from keyrun.forge.queues.protocol import Queue, System


@lru_cache(1024)
def open_queue(system: System, api_url: str, project: str, queue: str, access: App | str) -> Queue:
    """Clients are kept, for they remember rate limits, installation tokens and answers."""
    match system:
        case "github":
            return GitHubQueue(GitHub(api_url, project, access))
        case "gitea" | "forgejo":
            kind = GiteaQueue if system == "gitea" else ForgejoQueue
            return kind(Gitea(api_url, project, str(access)), api_url, project)
        case "gitlab":
            return GitLabQueue(api_url, project, str(access))
        case "buildkite":
            return BuildkiteQueue(api_url, project, queue, str(access))
