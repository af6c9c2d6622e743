"""A repository whose jobs can be moved."""

import textwrap

from tests.support.github_actions import DAY, Job, ago

BOX = "keyrun-box"
READS = "${{ vars.LINUX_RUNNER || 'ubuntu-latest' }}"
READS_JSON = "${{ fromJSON(vars.LINUX_RUNNER || '\"ubuntu-latest\"') }}"
CI = """
on: {push: {branches: [main]}, pull_request: {}}
jobs:
  test:
    runs-on: ${{ vars.RUNNER_CI || vars.LINUX_RUNNER || 'ubuntu-latest' }}
  lint:
    runs-on: ubuntu-latest  # has the licence
"""


def workflows(**sources):
    return {f".github/workflows/{name}.yml": textwrap.dedent(source) for name, source in sources.items()}


def one_job(runs_on, on="{push: {branches: [main]}}", name="job", **more):
    keys = "".join(f"    {key}: {value}\n" for key, value in more.items())
    return f"on: {on}\njobs:\n  {name}:\n    runs-on: {runs_on}\n{keys}"


def with_jobs(hub, slug, **about):
    """`test` has run for 10 minutes on each of 3 days, and one runner is online."""
    repo = hub.with_actions(slug, files=workflows(ci=CI), **about)
    repo.add_runner(f"{BOX}-1-0a1b2c3d", "linux", "x64", BOX)
    for day in (1, 2, 3):
        repo.run(Job("test", wait=10 * day, seconds=600), Job("lint"), at=ago(day * DAY))
    return repo


def on_box(name="test", **fields):
    return Job(name, **{"runner": f"{BOX}-1-ffffffff", "labels": (BOX,)} | fields)
