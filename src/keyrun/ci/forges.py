"""Each repository's forge client and git credentials."""

import json

from keyrun.ci.hub import Hub
from keyrun.ci.rows import Repo
from keyrun.forge.actions import Actions
from keyrun.forge.catalog import Kind, kind_named
from keyrun.forge.clients import open_forge
from keyrun.forge.github_app import App
from keyrun.forge.kinds.github import GitHub
from keyrun.forge.protocol import Forge


def forge_of(hub: Hub, repo: Repo) -> Forge | None:
    """Clients are kept, for they remember rate limits, installation tokens and answers."""
    if repo.forge == "git" or repo.api_url is None or repo.slug is None:
        return None
    made_from = repo.api_url, repo.slug, repo.credential or hub.setting(_setting(repo.api_url))
    if (known := hub.forges.get(repo.name)) and known[0] == made_from:
        return known[1]
    login = own_login(hub, repo)
    app = None if login else app_for(hub, repo.api_url)
    forge = open_forge(repo.forge, repo.api_url, repo.slug, token=login[1] if login else None, app=app)
    hub.forges[repo.name] = made_from, forge
    return forge


def kind_of(repo: Repo) -> Kind | None:
    return None if repo.forge == "git" else kind_named(repo.forge)


def actions_of(hub: Hub, repo: Repo) -> Actions | None:
    forge = forge_of(hub, repo)
    return forge.actions if isinstance(forge, GitHub) else None


def git_login(hub: Hub, repo: Repo) -> tuple[str, str] | None:
    forge = forge_of(hub, repo)
    return forge.git_credentials() if forge else own_login(hub, repo)


def sealed_login(hub: Hub, name: str, user: str, password: str) -> str:
    return hub.vault.seal(json.dumps([user, password]), "login", name)


def keep_app(hub: Hub, app: App, webhook_secret: str) -> None:
    sealed = hub.vault.seal(json.dumps([app.app_id, app.private_key, webhook_secret]), "app", app.api_url)
    hub.set_setting(_setting(app.api_url), sealed)


def app_for(hub: Hub, api_url: str) -> App | None:
    found = _app(hub, api_url)
    return App(api_url, *found[:2]) if found else None


def app_secrets(hub: Hub) -> dict[str, str]:
    """The webhook secret of each GitHub host's App, by its API's address."""
    names = hub.db.column("SELECT name FROM settings WHERE name LIKE ?", _setting("%"))
    apps = {url: _app(hub, url) for url in (name.removeprefix(_setting("")) for name in names)}
    return {url: app[2] for url, app in apps.items() if app}


def _app(hub: Hub, api_url: str) -> tuple[int, str, str] | None:
    sealed = hub.setting(_setting(api_url))
    return sealed and tuple(json.loads(hub.vault.open(sealed, "app", api_url)))


def _setting(api_url: str) -> str:
    return f"github-app {api_url}"


def own_login(hub: Hub, repo: Repo) -> tuple[str, str] | None:
    if repo.credential is None:
        return None
    user, password = json.loads(hub.vault.open(repo.credential, "login", repo.name))
    return user, password
