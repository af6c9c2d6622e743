"""What the stages of one build take from outside the Dockerfile."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from keyrun.define.analysis.docker.syntax import UNKNOWN, Dockerfile, Instruction, expand

_REMOTE = re.compile(r"(?:https?|git|ssh)://|git@")
_AUTOMATIC = re.compile(r"(?:BUILD|TARGET)(?:PLATFORM|OS|ARCH|VARIANT)")
_SEPARATOR = re.compile(r"[;|\n(`]|(?<![<>])&")
_ASSIGNMENTS = re.compile(r"^(?:\s*(?:\w+=\S*|if|then|else|elif|do|while|!|\{)(?=\s|$))*")
_OFFLINE = re.compile(
    r"\[\[?|:|\}|add(?:group|user)|cat|cd|ch(?:grp|mod|own)|cp|cut|date|done|echo|exit|export|false|fi|for|grep|head"
    r"|(?:group|user)(?:add|mod)|gunzip|gzip|id|install|ln|ls|mkdir|mv|printf|pwd|read|rm|rmdir|sed|set|sha\d+sum|sort"
    r"|tail|tar|tee|test|touch|tr|true|uname|uniq|unzip|wc|whoami"
)
_FETCHES = re.compile(r"://|\b(?:apk|apt|apt-get|cargo|curl|dnf|git|go|npm|pacman|pip3?|wget|yum|zypper)\b")
_OWNERS = re.compile(r"\b(?:chown|chgrp|adduser|useradd)\b")


@dataclass
class Stage:
    name: str | None
    origin: tuple[str, str]
    """What follows FROM, before and after its arguments are put in."""
    env: dict[str, str] = field(default_factory=dict)
    args: dict[str, str] = field(default_factory=dict)
    triggers: list[Instruction] = field(default_factory=list)
    """What ONBUILD leaves for the stages that start from this one."""
    stages: list["Stage"] = field(default_factory=list)
    images: list[tuple[str, str]] = field(default_factory=list)
    """References as written, each with the platform that it insists on, if any."""
    sources: list[tuple[str, ...]] = field(default_factory=list)
    """By instruction: paths and patterns in the context."""
    scripts: list[str] = field(default_factory=list)
    adds_remote: bool = False
    needs_secrets: bool = False
    sets_owners: bool = False


def needed_stages(file: Dockerfile, given: Mapping[str, str], target: str, processor: str) -> list[Stage]:
    """The target first. Empty if there is no such stage."""
    platform = {"PLATFORM": f"linux/{processor}", "OS": "linux", "ARCH": processor, "VARIANT": ""}
    global_args = {side + name: value for side in ("BUILD", "TARGET") for name, value in platform.items()}
    stages: list[Stage] = []
    args, pending = global_args, list(reversed(file.instructions))
    while pending:
        instruction = pending.pop()
        variables = args | stages[-1].env if stages else args
        if instruction.keyword == "FROM":
            stages.append(_start(instruction, global_args, stages))
            args = stages[-1].args
            pending += [trigger for parent in stages[-1].stages for trigger in reversed(parent.triggers)]
        elif instruction.trigger:
            stages[-1].triggers.append(instruction.trigger)
        elif instruction.keyword == "ARG":
            for name, has_default, default in (word.partition("=") for word in instruction.words):
                value = given.get(name, expand(default, variables) if has_default else global_args.get(name))
                args |= {} if value is None else {name: value}
        else:
            _follow(instruction, variables, global_args | variables, stages)
    needed = [stage for stage in stages if stage.name == target.lower()][-1:] if target else stages[-1:]
    for stage in needed:
        needed += [other for other in stage.stages if not any(other is known for known in needed)]
    return needed


def may_fetch(script: str, *, has_base: bool) -> bool:
    """A base may hold any program, so there only well-known commands are taken to stay offline."""
    if not has_base:
        return bool(_FETCHES.search(script))
    commands = (_ASSIGNMENTS.sub("", command).split() for command in _SEPARATOR.split(script))
    names = (words[0].rstrip(")\"'").rpartition("/bin/")[2] for words in commands if words)
    return not all(_OFFLINE.fullmatch(name) or name.startswith(("#", "<<")) for name in names)


def _start(instruction: Instruction, global_args: Mapping[str, str], earlier: list[Stage]) -> Stage:
    words = instruction.words
    stage = Stage(words[2].lower() if len(words) == 3 else None, (words[0], expand(words[0], global_args)))
    chosen = {name: value for name, value in global_args.items() if not _AUTOMATIC.fullmatch(name)}
    platforms = (expand(value, chosen) for value in instruction.flag("platform"))
    _use(stage, stage.origin[1], earlier, next((value for value in platforms if UNKNOWN not in value), ""))
    for parent in stage.stages:
        stage.env, stage.args, stage.sets_owners = dict(parent.env), dict(parent.args), parent.sets_owners
    return stage


def _use(stage: Stage, name: str, earlier: list[Stage], platform: str = "") -> None:
    named = [other for number, other in enumerate(earlier) if name.lower() in (other.name, str(number))]
    if named:
        stage.stages.append(named[-1])
    elif name != "scratch":
        stage.images.append((name or UNKNOWN, platform))


def _follow(
    instruction: Instruction, variables: Mapping[str, str], for_names: Mapping[str, str], stages: list[Stage]
) -> None:
    stage, words = stages[-1], instruction.words
    if instruction.keyword == "ENV" and words:
        pairs = [word.partition("=")[::2] for word in words] if "=" in words[0] else [(words[0], " ".join(words[1:]))]
        stage.env |= {name: expand(value, variables) for name, value in pairs}
    elif instruction.keyword in ("ADD", "COPY"):
        stage.sets_owners |= bool(instruction.flag("chown"))
        sources = [expand(word, variables) or UNKNOWN for word in words[:-1] if not word.startswith("<<")]
        local = tuple(source for source in sources if not _REMOTE.match(source))
        stage.adds_remote |= len(local) < len(sources)
        if origin := instruction.flag("from"):
            _use(stage, expand(origin[0], for_names), stages[:-1])
        elif local:
            stage.sources.append(local)
    elif instruction.keyword == "RUN":
        is_shell = instruction.exec_form and words[1:2] == ["-c"] and words[0].endswith("sh")
        command = words[-1] if is_shell else " ".join(words)
        stage.scripts.append("\n".join([command, *instruction.heredocs]))
        stage.sets_owners |= bool(_OWNERS.search(stage.scripts[-1]))
        for mount in _mounts(instruction, for_names):
            kind = mount.get("type", "bind")
            stage.needs_secrets |= kind in ("secret", "ssh")
            if "from" in mount:
                _use(stage, mount["from"], stages[:-1])
            elif kind == "bind":
                stage.sources.append((mount.get("source") or mount.get("src") or ".",))


def _mounts(instruction: Instruction, variables: Mapping[str, str]) -> Iterator[dict[str, str]]:
    for mount in instruction.flag("mount"):
        options = (option.partition("=") for option in expand(mount, variables).split(","))
        yield {name.lower(): value for name, _, value in options}
