"""Links that let a person in, who is signed in, and what an admin may know of the server's settings."""

import time
from importlib.metadata import version

from keyrun.auth import people
from keyrun.auth.roles import OPERATOR, Caller, PersonRole
from keyrun.ci.hub import Hub
from keyrun.ci.values import ProviderInfo, ServerSettings, SetupLink, SignInInfo, SignIns
from keyrun.model.times import timestamp


def invite(hub: Hub, caller: Caller, name: str, role: PersonRole, own_url: str) -> SetupLink:
    return SetupLink(f"{hub.url or own_url}/sign-in?link={people.make_link(hub.db, caller, name, role)}")


def first_link(hub: Hub, own_url: str) -> SetupLink | None:
    """Until somebody has signed in, each start makes one."""
    if hub.db.value("SELECT 1 FROM audit_log WHERE action = 'person.sign_in' LIMIT 1"):
        return None
    return invite(hub, OPERATOR, "", "owner", own_url)


def list_sign_ins(hub: Hub, caller: Caller) -> SignIns:
    caller.require_every_repository("list the people")
    found = people.SIGN_INS.select(hub.db, "expires_at > ? ORDER BY name, created_at", time.time())
    return SignIns([
        SignInInfo(
            each.id, each.person, each.name, each.role_under(hub.config.sign_in), each.provider, each.is_link,
            timestamp(each.created_at), timestamp(each.expires_at),
        )
        for each in found
    ])  # fmt: skip


def server_settings(hub: Hub, caller: Caller) -> ServerSettings:
    caller.require_every_repository("read the server's settings")
    config = hub.config
    providers = [ProviderInfo(name, each.kind, each.url, each.roles) for name, each in config.sign_in.items()]
    return ServerSettings(
        version("keyrun"), config.public_url, "postgresql" if config.database else "sqlite",
        config.bucket.url if config.bucket else None, config.worker.enabled, *config.rates,
        config.keep.logs_days, config.keep.outputs_days, providers,
    )  # fmt: skip
