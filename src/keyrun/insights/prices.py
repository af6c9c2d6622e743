"""GitHub's prices, and which of them a job's labels ask for."""

import re
from collections.abc import Sequence
from typing import Literal

Plan = Literal["free", "pro", "team", "enterprise"]
System = Literal["linux", "windows", "macos"]
OTHER_SYSTEMS: dict[System, str] = {"macos": "macOS", "windows": "Windows"}
"""Than Linux, as people spell them."""

READ_ON = "2026-12-27"
"""From "Actions runner pricing" and "GitHub Actions billing" in GitHub's documentation."""

INCLUDED_MINUTES: dict[Plan, int] = {"free": 2000, "pro": 3000, "team": 3000, "enterprise": 50_000}

STANDARD = {
    "linux_slim": 0.002,
    "linux": 0.006,
    "linux_arm": 0.005,
    "windows": 0.010,
    "windows_arm": 0.010,
    "macos": 0.062,
}
"""Dollars a minute. These are free for public repositories, and included minutes pay for them."""

_BY_CORES = {
    "linux_{}_core": {4: 0.012, 8: 0.022, 16: 0.042, 32: 0.082, 64: 0.162, 96: 0.252},
    "linux_{}_core_arm": {2: 0.005, 4: 0.008, 8: 0.014, 16: 0.026, 32: 0.050, 64: 0.098},
    "windows_{}_core": {4: 0.022, 8: 0.042, 16: 0.082, 32: 0.162, 64: 0.322, 96: 0.552},
    "windows_{}_core_arm": {2: 0.008, 4: 0.014, 8: 0.026, 16: 0.050, 32: 0.098, 64: 0.194},
}
PRICES = STANDARD | {name.format(cores): usd for name, sizes in _BY_CORES.items() for cores, usd in sizes.items()}
PRICES |= {"linux_2_core_advanced": 0.006, "linux_4_core_gpu": 0.052, "windows_4_core_gpu": 0.102}
PRICES |= {"macos_l": 0.077, "macos_xl": 0.102}

_VENDORS = ("blacksmith-", "buildjet-", "depot-", "namespace-profile-", "nscloud-", "runs-on", "ubicloud", "warp-")
_IMAGE = re.compile(r"(ubuntu|windows|macos)-(?:latest|slim|[\d.]+)(?:-(arm|intel|large|xlarge|xl|vs\d+))?")
_CORES = re.compile(r"(?<![\d.])(\d{1,2})[-_ ]?(?:cores?|v?cpus?|c)(?![a-z])")


def image_kind(labels: Sequence[str]) -> str | None:
    """If they name one of GitHub's own images."""
    if len(labels) != 1 or not (image := _IMAGE.fullmatch(label := labels[0].lower())):
        return None
    if image[1] == "macos":
        return {"large": "macos_l", "xl": "macos_l", "xlarge": "macos_xl"}.get(image[2], "macos")
    if image[2] in ("large", "xlarge", "xl"):
        return None
    return "linux_slim" if label == "ubuntu-slim" else system_of(labels) + "_arm" * (image[2] == "arm")


def guessed_kind(labels: Sequence[str]) -> str | None:
    """A larger runner has the name that its organization gave it, which often tells its size."""
    text, system = " ".join(labels).lower(), system_of(labels)
    cores = _CORES.search(text)
    kind = f"{system}_4_core_gpu" if "gpu" in text else cores and f"{system}_{cores[1]}_core" + "_arm" * ("arm" in text)
    kind = "linux_2_core_advanced" if kind == "linux_2_core" else kind
    return kind if kind in PRICES else None


def is_rented(labels: Sequence[str]) -> bool:
    return any(label.lower().startswith(_VENDORS) for label in labels)


def system_of(labels: Sequence[str]) -> System:
    text = " ".join(labels).lower()
    return (
        "macos"
        if re.search(r"macos|darwin|\bmac\b|\bosx", text)
        else "windows"
        if re.search(r"\bwin", text)
        else "linux"
    )
