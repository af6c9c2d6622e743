"""The figures that costs are estimated from."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, Self

import pydantic
from pydantic import ConfigDict, Field, StringConstraints, TypeAdapter, ValidationError, model_validator

from keyrun.db.protocol import Records
from keyrun.insights.prices import PRICES, READ_ON, STANDARD, Plan
from keyrun.insights.values import HOSTED, NEVER_PICKED_UP
from keyrun.model.errors import UsageError, did_you_mean
from keyrun.model.plain import plain

_STRICT = ConfigDict(extra="forbid", allow_inf_nan=False)

Name = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f]+$")
]
Watts = Annotated[float, Field(ge=0, le=1e6)]
Money = Annotated[float, Field(ge=0, le=1e6)]


@pydantic.dataclasses.dataclass(frozen=True, config=_STRICT)
class Machine:
    name: Name
    runners: Annotated[list[Name], Field(max_length=200)] = field(default_factory=list)
    """Patterns of names. With none, it has the runner of its own name."""
    idle_watts: Watts | None = None
    loaded_watts: Watts | None = None
    wear_per_hour: Money | None = None
    """Each None is as for any other machine."""
    is_always_on: bool = True


@pydantic.dataclasses.dataclass(frozen=True, config=_STRICT)
class CostSettings:
    """The defaults are examples."""

    plan: Plan = "free"
    account_plans: Annotated[dict[Name, Plan], Field(max_length=200)] = field(default_factory=dict)
    currency: Annotated[str, StringConstraints(strip_whitespace=True, to_upper=True, pattern=r"^[A-Za-z]{3}$")] = "USD"
    usd_rate: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """What one unit of the currency is worth."""
    kwh_price: Money = 0.20
    idle_watts: Watts = 15
    loaded_watts: Watts = 90
    wear_per_hour: Money = 0
    hosted_slowdown: Annotated[float, Field(ge=0.1, le=100)] = 1.5
    """How much longer an own machine's job would take on the 2 cores that GitHub gives a private repository."""
    machines: Annotated[list[Machine], Field(max_length=500)] = field(default_factory=list)
    prices: dict[Name, Money] = field(default_factory=dict)
    labels: Annotated[dict[Name, Name], Field(max_length=200)] = field(default_factory=dict)
    """Which kind of GitHub's runners a label asks for."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.currency != "USD" and self.usd_rate is None:
            raise ValueError(f"say what one {self.currency} is worth in US dollars")
        if kind := next((kind for kind in (*self.prices, *self.labels.values()) if kind not in PRICES), None):
            raise ValueError(f'GitHub has no runner of the kind "{kind}". {did_you_mean(kind, PRICES, "")}'.strip(" ."))
        names = [HOSTED, NEVER_PICKED_UP, *(machine.name for machine in self.machines)]
        if taken := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f'the name "{taken}" is taken')
        for name in ("a machine", *names[2:]):
            if (power := self.power_of(name)).loaded_watts < power.idle_watts:
                raise ValueError(f"{name} cannot use fewer watts when it is loaded than when it is idle")
        return self

    def power_of(self, name: str) -> "Power":
        own = next((machine for machine in self.machines if machine.name == name), None)
        given = (own.idle_watts, own.loaded_watts, own.wear_per_hour, own.is_always_on) if own else (None,) * 4
        usual = self.idle_watts, self.loaded_watts, self.wear_per_hour, True
        return Power._make(usual[n] if figure is None else figure for n, figure in enumerate(given))

    def price(self, kind: str) -> float:
        return self.prices.get(kind, PRICES[kind])

    def plan_of(self, account: str) -> Plan:
        return next((plan for name, plan in self.account_plans.items() if name.lower() == account.lower()), self.plan)

    def in_usd(self, amount: float) -> float:
        return amount if self.currency == "USD" else amount * (self.usd_rate or 1)


class Power(NamedTuple):
    idle_watts: float
    loaded_watts: float
    wear_per_hour: float
    is_always_on: bool


class Price(NamedTuple):
    kind: str
    usd_per_minute: float
    is_standard: bool
    is_edited: bool


@dataclass(frozen=True)
class ShownSettings:
    is_saved: bool
    settings: CostSettings
    prices_read_on: str
    prices: list[Price]


def checked(given: Mapping[str, Any]) -> CostSettings:
    try:
        return TypeAdapter(CostSettings).validate_python(given)
    except ValidationError as error:
        first = error.errors()[0]
        place = " ".join(str(part).replace("_", " ") for part in first["loc"] if not isinstance(part, int))
        problem = first["msg"].removeprefix("Value error, ")
        if first["type"] == "string_pattern_mismatch":
            problem = "write three letters, such as EUR" if place == "currency" else "it holds a control character"
        elif first["type"] == "float_parsing":
            problem = "write a plain number, with a point for decimals, such as 0.25"
        raise UsageError("usage", f"{place}: {problem}" if place else problem, "Correct it, and try again.") from None


def pairs(texts: list[str], what: str) -> dict[str, str]:
    """From NAME=VALUE."""
    if wrong := next((text for text in texts if "=" not in text), None):
        raise UsageError("usage", f'{what}: "{wrong[:100]}" has no =', "Write NAME=VALUE.")
    return {name.strip(): value.strip() for name, _, value in (text.rpartition("=") for text in texts)}


def show(db: Records) -> ShownSettings:
    row = db.execute("SELECT value FROM actions_settings WHERE name = 'costs'").fetchone()
    settings = checked(json.loads(row[0])) if row else CostSettings()
    prices = [Price(kind, settings.price(kind), kind in STANDARD, kind in settings.prices) for kind in PRICES]
    return ShownSettings(row is not None, settings, READ_ON, prices)


def save(db: Records, settings: CostSettings) -> ShownSettings:
    query = "INSERT INTO actions_settings VALUES ('costs', ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value"
    db.execute(query, (json.dumps(plain(settings)),))
    return show(db)


def with_machine(settings: CostSettings, name: str, changes: Mapping[str, Any] | None) -> CostSettings:
    """None takes it away."""
    machines = {machine["name"]: machine for machine in plain(settings.machines)}
    if changes is not None:
        machines[name] = {**machines.get(name, {}), "name": name, **changes}
    elif not machines.pop(name, None):
        hint = did_you_mean(name, machines, "`keyrun runner settings` lists them.")
        raise UsageError("unknown_machine", f'there is no machine "{name}"', hint)
    return checked(plain(settings) | {"machines": list(machines.values())})
