"""keyrun.toml: a server's settings. Every one has a default."""

import os
import re
import tomllib
from typing import Annotated, Any, Literal

import limits
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from keyrun.admission.lanes import DEFAULT_LIMITS, Lane, Limits
from keyrun.admission.prices import Rates
from keyrun.auth.provider_settings import Provider
from keyrun.cache.server.quotas import Quota, Quotas
from keyrun.model.errors import Location, UsageError
from keyrun.model.units import GIB, parse_duration_ms, parse_size


def _rate(text: str) -> str:
    limits.parse(text)
    return text


def _size(text: object) -> int:
    return parse_size(str(text))


def _seconds(text: object) -> float:
    return parse_duration_ms(str(text)) / 1000


def _database(url: str) -> str:
    if not re.match(r"postgres(ql)?://", url):
        raise ValueError("it must start with postgresql://; leave it out for SQLite")
    return url


Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0)]
Bytes = Annotated[int, BeforeValidator(_size), Field(gt=0)]
Usd = Annotated[float, Field(ge=0, le=10_000)]
Url = Annotated[str, Field(pattern=r"^https?://[^\s/]+\S*$"), AfterValidator(lambda url: url.rstrip("/"))]
Rate = Annotated[str, AfterValidator(_rate)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Bucket(_Section):
    url: str = Field(pattern=r"^s3://[^/\s]+")
    endpoint: Url | None = None
    region: str | None = None


class OwnWorker(_Section):
    enabled: bool = True
    cpus: int | None = Field(default=None, ge=1, le=4096)
    memory: Bytes | None = None
    open_tasks: bool = True
    forks: bool = True
    canary: bool = False
    drain: Seconds = 30


class LaneLimits(_Section):
    floor: int | None = Field(default=None, ge=0)
    cap: int | None = Field(default=None, ge=0)


class Prices(_Section):
    vcpu_hour_usd: Usd = Rates().vcpu_hour_usd
    gpu_hour_usd: Usd = Rates().gpu_hour_usd


class Keep(_Section):
    logs_days: float = Field(default=30, ge=0)
    outputs_days: float = Field(default=30, ge=0)


class Requests(_Section):
    per_token: Rate = "600/10 seconds"
    per_worker_token: Rate = "20000/10 seconds"
    per_address: Rate = "300/10 seconds"
    max_upload: Bytes = 10 * GIB


class CacheQuota(_Section):
    shared: Bytes | None = None
    overlay: Bytes | None = None
    overlays: Bytes | None = None

    def over(self, base: Quota) -> Quota:
        return base._replace(**self.model_dump(include=set(Quota._fields), exclude_none=True))


class CachedRepository(CacheQuota):
    prebuilds: list[str] = []
    oidc_issuer: Url | None = None


class Cache(CacheQuota):
    downloads: Bytes = 50 * GIB
    disk: Bytes = 100 * GIB
    lease: Seconds = 300
    grpc_listen: str | None = None
    images: dict[Annotated[str, Field(pattern=r"^[a-z0-9]+([.-][a-z0-9]+)+$")], Url] = {}
    repos: dict[str, CachedRepository] = {}

    @property
    def quotas(self) -> Quotas:
        default = self.over(Quota())
        return Quotas(default, {name: each.over(default) for name, each in self.repos.items()}, self.downloads)


class Vm(_Section):
    required: list[Literal["untrusted", "shared", "protected"]] = ["untrusted"]
    keys: list[Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$"), AfterValidator(str.lower)]] = []
    promote_after: int = Field(default=20, ge=0)
    roll_back_after: int = Field(default=3, ge=1)


class Pools(_Section):
    poll: Seconds = 20
    hung_after: Seconds = 300


class Config(_Section):
    listen: str = "127.0.0.1:8470"
    public_url: Url | None = None
    database: Annotated[str, AfterValidator(_database)] | None = None
    bucket: Bucket | None = None
    master_key_file: str | None = None
    trusted_proxies: list[str] = ["127.0.0.1", "::1"]
    poll_git: Seconds = 2
    poll_forge: Seconds = 30
    poll_proposals: Seconds = 15
    read_forks: Seconds = 60
    await_pull_request: Seconds = 10
    sync_actions: Seconds = 600
    lease: Seconds = 20
    audit_sample: int = Field(default=10, ge=0, le=10_000)
    host_paths: list[str] = []
    rule_libraries: list[str] = ["https://"]
    worker: OwnWorker = OwnWorker()
    lanes: dict[Lane, LaneLimits] = {}
    prices: Prices = Prices()
    keep: Keep = Keep()
    requests: Requests = Requests()
    cache: Cache = Cache()
    vm: Vm = Vm()
    pools: Pools = Pools()
    sign_in: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,40}$")], Provider] = {}

    @property
    def rates(self) -> Rates:
        return Rates(self.prices.vcpu_hour_usd, self.prices.gpu_hour_usd)

    @property
    def limits(self) -> dict[Lane, Limits]:
        given = {lane: each.model_dump(exclude_none=True) for lane, each in self.lanes.items()}
        return {lane: default._replace(**given.get(lane, {})) for lane, default in DEFAULT_LIMITS.items()}


def read_config(path: str | None) -> Config:
    if path is None:
        return Config()
    try:
        with open(path, encoding="utf-8-sig") as stream:
            document: dict[str, Any] = tomllib.loads(stream.read())
        config = Config.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        problem = "there is no such setting" if first["type"] == "extra_forbidden" else first["msg"]
        problem = f"{'.'.join(map(str, first['loc']))}: {problem.removeprefix('Value error, ')}"
    except UnicodeDecodeError:
        problem = "it is not UTF-8"
    except RecursionError:
        problem = "it is nested too deeply"
    except (OSError, ValueError) as error:  # also a number that is too long
        problem = str(error)
    else:
        return _with_files_beside(config, os.path.dirname(path))
    raise UsageError("bad_config", problem, "docs/operating.md lists the settings.", Location(path))


def _with_files_beside(config: Config, folder: str) -> Config:
    key_file = config.master_key_file and os.path.join(folder, config.master_key_file)
    providers = {
        name: each.model_copy(update={"client_secret_file": os.path.join(folder, each.client_secret_file)})
        for name, each in config.sign_in.items()
    }
    return config.model_copy(update={"master_key_file": key_file, "sign_in": providers})
