"""Sizes and durations, as people write and read them."""

import re

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

_NUMBER = r"(\d{1,15}(?:\.\d{1,9})?) *"
_SIZE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


def parse_size(text: str) -> int:
    match = re.fullmatch(_NUMBER + r"([a-z]*)", text.strip().lower())
    if not match or match[2] not in _SIZE_UNITS:
        raise ValueError(f'"{text}" is not a size')
    return int(float(match[1]) * _SIZE_UNITS[match[2]])


def parse_duration_ms(text: str) -> int:
    part = _NUMBER + r"(ms|s|m|h) *"
    if not re.fullmatch(f"(?:{part})+", text.strip()):
        raise ValueError(f'"{text}" is not a duration')
    return round(1000 * sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, text)))


def format_size(size: int) -> str:
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size >= unit:
            return f"{size / unit:.1f}".removesuffix(".0") + f" {name}"
    return f"{size} B"


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 60:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest}s" if rest else f"{minutes}m"


def format_span(seconds: float) -> str:
    """From an hour on, to the minute."""
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours}h{minutes}m" if hours else format_duration(seconds) if seconds else "0s"
