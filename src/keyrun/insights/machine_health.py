"""How the own machines are doing, and advice on their memory, swap and disk."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from keyrun.insights.health import HEARTBEAT_S
from keyrun.insights.health_records import Heard, Reported
from keyrun.insights.values import Advice, MachineState, Numbers
from keyrun.insights.window import Window
from keyrun.model.times import timestamp
from keyrun.model.units import GIB, MIB, format_size
from keyrun.model.wording import counted

SILENT_AFTER_S = 3 * HEARTBEAT_S
NEAR_CAP = 0.9
BUSY_SWAP = MIB
"""Bytes a second. Swap that is merely full slows nothing."""
LOW_DISK = 2 * GIB
_BRIEF_S = 60


@dataclass
class _Jobs:
    count: int = 0
    peak_memory: int | None = None
    killed: list[Reported] = field(default_factory=list)
    near_cap: list[Reported] = field(default_factory=list)
    swap_rates: list[float] = field(default_factory=list)
    """Of those that were busy."""

    def add(self, report: Reported) -> None:
        self.count += 1
        if report.peak_memory is not None:
            self.peak_memory = max(self.peak_memory or 0, report.peak_memory)
        if report.oom_kills:
            self.killed.append(report)
        elif _share_of_cap(report.peak_memory, report.memory_cap) >= NEAR_CAP:
            self.near_cap.append(report)
        if (rate := report.swapped / max(_BRIEF_S, report.ended_at - report.started_at)) >= BUSY_SWAP:
            self.swap_rates.append(rate)


def machine_health(windows: Sequence[Window], now: float) -> tuple[list[MachineState], list[Advice]]:
    heard, jobs, repos = defaultdict[str, list[Heard]](list), defaultdict[str, _Jobs](_Jobs), dict[str, str]()
    advice: list[Advice] = []
    for window in windows:
        here = defaultdict[str, _Jobs](_Jobs)
        for report in window.fleet.reports():
            for tallies in (here, jobs):
                tallies[window.fleet.machine_of(report.host)].add(report)
        for name, each in window.fleet.heard.items():
            heard[name] += each
            repos.setdefault(name, window.name)
        advice += [each for name in sorted(here) for each in _on_jobs(name, here[name], window.name)]
    states = [_state(name, heard[name], jobs[name], now) for name in sorted({*heard, *jobs})]
    told = {(each.code, each.evidence["machine"]) for each in advice}
    at_present = (each for state in states if state.status == "reporting" for each in _on_now(state, repos[state.name]))
    advice += [each for name in sorted(repos) for each in _namesakes(name, heard[name], now, repos[name])]
    return states, advice + [each for each in at_present if (each.code, each.evidence["machine"]) not in told]


def _state(name: str, heard: list[Heard], jobs: _Jobs, now: float) -> MachineState:
    totals = jobs.count, jobs.peak_memory, len(jobs.killed)
    if not heard:
        return MachineState(name, "unknown", None, None, (name,), None, None, (), *totals)
    heard = sorted(heard, key=lambda each: each.seen_at)
    beat, seen_at, swap_rate, _ = heard[-1]
    current = [each.heartbeat for each in heard if seen_at - each.seen_at <= SILENT_AFTER_S]
    runners = {(runner.name, runner.repo or ""): runner for each in current for runner in each.runners}
    return MachineState(
        name, "reporting" if now - seen_at <= SILENT_AFTER_S else "silent", timestamp(seen_at), beat.platform,
        tuple(sorted({each.heartbeat.host for each in heard})), beat.use,
        None if swap_rate is None else round(swap_rate), tuple(runners[key] for key in sorted(runners)), *totals,
    )  # fmt: skip


def _on_jobs(machine: str, jobs: _Jobs, repo: str) -> Iterator[Advice]:
    numbers: Numbers = {"machine": machine, "jobs": jobs.count}
    of_all = f"of {counted(jobs.count, 'job')} on {machine}"
    if jobs.killed:
        last = jobs.killed[-1]
        under = f", under a cap of {format_size(last.memory_cap)}" if last.memory_cap else ""
        message = (
            f"In {len(jobs.killed):,} {of_all}, the kernel killed a process for memory. The last was {last.job} of run "
            f"{last.run}{under}. Give the runner more memory, or have the job do less at once."
        )
        yield Advice("memory_kills", message, numbers | {"killed_jobs": len(jobs.killed), "run": last.run}, repo)
    if jobs.near_cap:
        worst = max(jobs.near_cap, key=lambda each: _share_of_cap(each.peak_memory, each.memory_cap))
        peak, cap = worst.peak_memory or 0, worst.memory_cap or 0
        message = (
            f"{len(jobs.near_cap):,} {of_all} came near the memory cap: {worst.job} took {format_size(peak)} of "
            f"{format_size(cap)}. Raise the cap before a job is killed."
        )
        figures: Numbers = {"jobs_near_cap": len(jobs.near_cap), "peak_memory": peak, "memory_cap": cap}
        yield Advice("memory_near_cap", message, numbers | figures, repo)
    if jobs.swap_rates:
        rate = round(max(jobs.swap_rates))
        message = (
            f"During {len(jobs.swap_rates):,} {of_all}, the machine swapped busily, at up to {format_size(rate)} a "
            "second. That slows jobs: add memory, or run fewer at once."
        )
        yield Advice("busy_swap", message, numbers | {"swapping_jobs": len(jobs.swap_rates), "swap_rate": rate}, repo)


def _on_now(state: MachineState, repo: str) -> Iterator[Advice]:
    numbers: Numbers = {"machine": state.name}
    if near := next((r for r in state.runners if _share_of_cap(r.memory_used, r.memory_cap) >= NEAR_CAP), None):
        used, cap = near.memory_used or 0, near.memory_cap or 0
        message = f"{near.name} uses {format_size(used)} of its {format_size(cap)}. Raise the cap."
        yield Advice("memory_near_cap", message, numbers | {"peak_memory": used, "memory_cap": cap}, repo)
    if killed := next((r for r in state.runners if r.oom_kills and not state.killed_jobs), None):
        kills = killed.oom_kills or 0
        message = (
            f"Since {killed.name} started, the kernel has killed {counted(kills, 'process', 'processes')} of it for "
            "memory. Give it more. With `keyrun runner hooks install`, the jobs are named."
        )
        yield Advice("memory_kills", message, numbers | {"oom_kills": kills}, repo)
    if (rate := state.swap_rate or 0) >= BUSY_SWAP:
        message = f"{state.name} is swapping {format_size(rate)} a second. Add memory, or run fewer jobs at once."
        yield Advice("busy_swap", message, numbers | {"swap_rate": rate}, repo)
    if state.use and state.use.disk_free < min(LOW_DISK, state.use.disk_total // 2):
        message = f"{state.name} has {format_size(state.use.disk_free)} of disk left. Free some before a job fills it."
        yield Advice("low_disk", message, numbers | {"disk_free": state.use.disk_free}, repo)


def _namesakes(name: str, heard: list[Heard], now: float, repo: str) -> Iterator[Advice]:
    boots = {each.heartbeat.boot for each in heard if now - each.seen_at <= SILENT_AFTER_S}
    if len(boots) > 1:
        message = (
            f"{len(boots):,} machines are called {name}, and are shown as one. Give each its own name with --host."
        )
        yield Advice("same_host_name", message, {"machine": name, "machines": len(boots)}, repo)


def _share_of_cap(used: int | None, cap: int | None) -> float:
    return used / cap if used and cap else 0
