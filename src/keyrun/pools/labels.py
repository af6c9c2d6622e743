"""Sizes, and the labels by which jobs ask for them."""

import re
from typing import NamedTuple

from keyrun.admission.lanes import Lane
from keyrun.admission.prices import MEMORY_PER_VCPU, Size
from keyrun.model.units import GIB, format_size, parse_size
from keyrun.model.wording import counted

_SIZE_NAME = r"(?!(?:.*-)?(?:agent|main|release)(?:-|$))[a-z0-9]+(?:-[a-z0-9]+)*"
_LABEL = re.compile(r"keyrun-([a-z0-9-]+?)(?:-(main|release|agent)|-(agent)-[\w.\[\]-]{1,100})?", re.ASCII)
_LANES: dict[str, Lane] = {"main": "main", "release": "release", "agent": "agents"}


class Machine(NamedTuple):
    """What a job with the label keyrun-NAME gets."""

    name: str
    cpus: int
    memory: int
    gpus: int = 0
    kvm: bool = False

    @property
    def size(self) -> Size:
        return Size(self.cpus, self.memory, self.gpus)

    @property
    def described(self) -> str:
        gpus = [counted(self.gpus, "GPU")] * bool(self.gpus)
        return ", ".join([counted(self.cpus, "vCPU"), format_size(self.memory), *gpus, *["nested KVM"] * self.kvm])

    def label(self, suffix: str = "") -> str:
        return f"keyrun-{self.name}{suffix}"


STANDARD = tuple(Machine(f"{cpus}c", cpus, cpus * MEMORY_PER_VCPU) for cpus in (4, 8, 16))


class Label(NamedTuple):
    size: str
    lane: Lane
    """That it asks for. Anyone can write any label."""


def read_label(text: str) -> Label | None:
    match = _LABEL.fullmatch(text.lower())
    return Label(match[1], _LANES.get(match[2] or match[3] or "", "people")) if match else None


def check_size_name(name: str) -> str:
    if not re.fullmatch(_SIZE_NAME, name):
        raise ValueError("a size's name has letters, digits and hyphens, and none of the words agent, main and release")
    return name


def read_machine(text: str) -> Machine:
    """From 8c, or NAME=8c with any of 64GiB, 1gpu and kvm after commas. Raises ValueError."""
    name, _, parts = text.strip().lower().removeprefix("keyrun-").partition("=")
    first, *others = (part.strip() for part in (parts or name).split(","))
    if not (cpus := re.fullmatch(r"([1-9][0-9]{0,2})c", first)) or "," in name:
        raise ValueError(f'"{text[:100]}" is not a size')
    machine = Machine(check_size_name(name.strip()), int(cpus[1]), int(cpus[1]) * MEMORY_PER_VCPU)
    for part in others:
        if part == "kvm":
            machine = machine._replace(kvm=True)
        elif gpus := re.fullmatch(r"([0-9]{1,2}) ?gpus?", part):
            machine = machine._replace(gpus=int(gpus[1]))
        elif (memory := parse_size(part)) >= GIB // 4:
            machine = machine._replace(memory=memory)
        else:
            raise ValueError(f'"{part}" is too little memory')
    return machine


def lane_named(label: str) -> Lane:
    read = read_label(label)
    return read[1] if read else "people"
