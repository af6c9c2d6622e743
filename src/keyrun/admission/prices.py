"""What a task costs. Money is a whole number of nano-dollars, so sums are exact in any order."""

import math
from typing import NamedTuple

from keyrun.model.times import HOUR_S
from keyrun.model.units import GIB

MEMORY_PER_VCPU = 4 * GIB

_NANO = 10**9


class Rates(NamedTuple):
    vcpu_hour_usd: float = 0.045
    gpu_hour_usd: float = 0.0

    def of_processor_time(self, seconds: float) -> float:
        """In dollars, for work that no server has metered."""
        return round(seconds * self.vcpu_hour_usd / HOUR_S, 9)


class Size(NamedTuple):
    """What a task needs, or what a worker has."""

    cpus: int
    memory: int
    gpus: int = 0

    def fits_in(self, other: "Size") -> bool:
        return self.cpus <= other.cpus and self.memory <= other.memory and self.gpus <= other.gpus


def billed_vcpus(size: Size) -> int:
    """Whole vCPUs, each with its share of memory. Lanes count in these too."""
    return max(size.cpus, -(-size.memory // MEMORY_PER_VCPU))


def metered_seconds(seconds: float) -> int:
    """A clock that stepped back earns no refund."""
    return max(0, math.ceil(seconds))


def cost(rates: Rates, size: Size, seconds: float) -> int:
    hourly = billed_vcpus(size) * nano(rates.vcpu_hour_usd) + size.gpus * nano(rates.gpu_hour_usd)
    return -(-hourly * metered_seconds(seconds) // HOUR_S)


def usd(nano: int) -> float:
    return nano / _NANO


def nano(usd: float) -> int:
    return round(usd * _NANO)


def dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 1 or not amount else "$" + f"{amount:.6f}".rstrip("0").ljust(4, "0")
