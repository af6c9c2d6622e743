"""The official MCP client, at /mcp and on the standard input of `keyrun mcp`."""

from functools import partial

import anyio
import pytest
from mcp import Client, StdioServerParameters

from tests.support.github import github
from tests.support.github_site import BAD, OnGitHub
from tests.support.mcp import TOOLS, called, served


@pytest.fixture
def hosted(single, tmp_path):
    with github(tmp_path / "github") as hub:
        yield OnGitHub(single, hub, tmp_path)


def test_every_tool_works_on_a_pull_request_with_the_callers_own_rights(single, hosted):
    project = hosted.project
    commit, number = hosted.open("agent/work", BAD, announce=False)
    about = {"repo": project.name, "pull_request": number}
    project.site.api("PUT", "/budgets", body={"kind": "project", "name": project.name, "period": "total", "usd": 5})

    async def announce_once_it_has_asked():
        def unanswered():
            return sum(line.get("path") == "/api/v1/status" for line in single.servers[0].lines)

        before = unanswered()
        while unanswered() == before:
            await anyio.sleep(0.05)
        hosted.announce_pull(number)

    async def main():
        async with served(single, single.token("agent", repositories=[project.name])) as client:
            assert {tool.name for tool in (await client.list_tools()).tools} == TOOLS
            call = partial(called, client, **about)
            assert await call("ci_status", True) == "no_runs"
            async with anyio.create_task_group() as group:
                group.start_soon(announce_once_it_has_asked)
                status = await call("ci_status", wait_s=60)
            assert (status["status"], status["commit"]) == ("FAILED", commit)
            found = await call("ci_failures")
            assert found == single.api("GET", "/failures", **about)
            assert found["failures"][0]["first_error"]["path"] == "t.sh"
            assert "missspelt" in (await call("ci_logs", task="test"))["text"]
            assert (await call("ci_logs", task="test", failed=True))["verdict"] == "code"
            assert await call("ci_explain", task="test") == single.api("GET", "/explanation", task="test", **about)
            assert await call("ci_explain", True, task="nothing") == "unknown_task"
            assert [task["state"] for task in (await call("ci_plan"))["tasks"]] == ["run"]
            again = await call("ci_run")
            assert (again["status"], again["lane"], again["commit"]) == ("FAILED", "agents", commit)
            assert {await call(tool, True, rev="main") for tool in ("ci_plan", "ci_run")} == {"usage"}
            assert [each["cap_usd"] for each in (await call("ci_budget"))["budgets"] if each["cap_usd"]] == [5]

        async with served(single, single.token("viewer")) as client:
            assert (await called(client, "ci_status", **about))["run"] == status["run"]
            assert await called(client, "ci_run", True, **about) == "forbidden"
        async with served(single, single.token("member", repositories=["another"])) as client:
            for tool in TOOLS - {"ci_run_placement", "ci_pools", "ci_pool_job"}:  # they name no repository
                is_of_all_jobs = tool in ("ci_overview", "ci_costs", "ci_placement", "ci_request_placement")
                asked = {"repo": project.name} if is_of_all_jobs else about
                task = {"task": "test"} if tool in ("ci_logs", "ci_explain") else {}
                assert await called(client, tool, True, **asked, **task) == "unknown_repository"

    anyio.run(main)


def test_on_standard_input_it_asks_the_server_about_pull_requests_and_runs_uncommitted_work_there(single, hosted):
    project = hosted.project
    commit, number = hosted.open("work", BAD)
    project.env["KEYRUN_TOKEN"] = single.token("agent", session=project.name)
    single.api("PUT", "/budgets", body={"kind": "session", "name": project.name, "period": "total", "usd": 2})

    async def main():
        server = StdioServerParameters(command=project.command[0], args=["mcp"], cwd=project.path, env=project.env)
        async with Client(server) as client:
            call = partial(called, client)
            status = await call("ci_status", pull_request=number, wait_s=60)
            assert (status["status"], status["commit"]) == ("FAILED", commit)
            assert [each["task"] for each in (await call("ci_failures", pull_request=number))["failures"]] == ["test"]

            project.write({"t.sh": "echo mended\n"})
            remote = await call("ci_run", remote=True)
            assert (remote["status"], remote["check"], remote["lane"]) == ("PASSED", "remote", "agents")
            assert (await call("ci_status"))["run"] == remote["run"]
            assert (await call("ci_logs", task="test"))["text"] == "mended\n"
            (budget,) = (each for each in (await call("ci_budget"))["budgets"] if each["cap_usd"] == 2)
            assert (budget["kind"], budget["spent_usd"]) == ("session", remote["usd"]) and remote["usd"] > 0

    anyio.run(main)
