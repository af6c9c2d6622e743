"""What the environment may change about microVMs."""

import os
import re
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

from keyrun.model.environment import GPU_KIND
from keyrun.model.errors import UsageError
from keyrun.model.units import GIB, TIB, parse_duration_ms, parse_size

T = TypeVar("T")

Accelerator = Literal["kvm", "tcg"]


class VmSettings(NamedTuple):
    image: str | None = None
    keys: tuple[str, ...] = ()
    accelerator: Accelerator | None = None
    pool: tuple[int, int] = (1, 8)
    overcommit: float = 1.5
    disk: int = 64 * GIB
    patience_s: float = 60
    gpu: str | None = None


def read_vm_settings() -> VmSettings:
    default = VmSettings()
    return VmSettings(
        _read("IMAGE", str, default.image, ""),
        _read("KEYS", _keys, default.keys, "the keys that `keyrun vm build` prints, with commas between"),
        _read("ACCELERATOR", _accelerator, default.accelerator, "kvm or tcg"),
        _read("POOL", _pool, default.pool, "the fewest and the most waiting guests, such as 1:8"),
        _read("OVERCOMMIT", lambda text: _within(float(text), 0, 100), default.overcommit, "a factor, such as 1.5"),
        _read("DISK", lambda text: _within(parse_size(text), 2 * GIB, 4 * TIB), default.disk, "from 2GiB to 4TiB"),
        _read(
            "PATIENCE", lambda text: _within(parse_duration_ms(text) / 1000, 2, 3600), default.patience_s, "2s to 1h"
        ),
        _read("GPU", _gpu, default.gpu, 'a model and a driver, such as "NVIDIA L4, 580.65.06"'),
    )


def _read(name: str, parse: Callable[[str], T], default: T, wanted: str) -> T:
    text = os.environ.get(variable := f"KEYRUN_VM_{name}", "").strip()
    try:
        return parse(text) if text else default
    except ValueError:
        raise UsageError("usage", f'{variable} cannot be "{text[:200]}"', f"Write {wanted}.") from None


def _keys(text: str) -> tuple[str, ...]:
    keys = tuple(text.lower().replace(",", " ").split())
    if not keys or not all(re.fullmatch("[0-9a-f]{64}", key) for key in keys):
        raise ValueError
    return keys


def _accelerator(text: str) -> Accelerator:
    known: tuple[Accelerator, ...] = ("kvm", "tcg")
    return known[known.index(text.lower())]


def _pool(text: str) -> tuple[int, int]:
    least, most = map(int, text.split(":"))
    return _within(least, 0, most), _within(most, 0, 1024)


def _gpu(text: str) -> str:
    if not re.fullmatch(GPU_KIND, text):
        raise ValueError
    return text


Number = TypeVar("Number", int, float)


def _within(value: Number, least: float, most: float) -> Number:
    if not least <= value <= most:
        raise ValueError
    return value
