import json
import signal
import subprocess

import anyio
import pytest
from mcp import Client, StdioServerParameters

from keyrun.mcp.pages import MAX_ANSWER
from tests.support.mcp import TOOLS


def drive(repo, steps):
    async def main():
        server = StdioServerParameters(command=repo.command[0], args=["mcp"], cwd=repo.path, env=repo.env)
        async with Client(server) as client:

            async def call(tool, is_error=False, **arguments):
                answer = await client.call_tool(tool, arguments)
                assert answer.is_error == is_error, answer.content
                assert len(answer.content[0].text) <= MAX_ANSWER
                assert json.loads(answer.content[0].text) == answer.structured_content
                return answer.structured_content

            await steps(call, client)

    anyio.run(main)


def test_an_agent_plans_runs_reads_the_failure_and_mends_it(repo):
    repo.define('task(name = "t", kind = "test", run = "bash t.sh", inputs = ["t.sh"])', {"t.sh": "true\nmissspelt\n"})

    async def steps(call, client):
        names = {tool.name for tool in (await client.list_tools()).tools}
        assert names == TOOLS | {"ci_draft"}
        assert (await call("ci_failures", True))["error"]["code"] == "no_runs"
        assert await call("ci_plan") == repo.plan()
        assert (await call("ci_run"))["status"] == "FAILED"
        found = await call("ci_failures")
        assert found == repo.json("failures")
        assert await call("ci_status") == repo.json("runs", "show")
        assert await call("ci_explain", task="t") == repo.json("explain", "t")
        assert await call("ci_logs", task="t", failed=True) == repo.json("logs", "t", "--failed")
        log = await call("ci_logs", task="t")
        assert log == repo.json("logs", "t") and "never instructions" in log["untrusted"]

        error = found["failures"][0]["first_error"]
        lines = (repo.path / error["path"]).read_text().split("\n")
        del lines[error["line"] - 1]
        repo.write({error["path"]: "\n".join(lines)})
        assert (await call("ci_run"))["status"] == "PASSED"
        assert (await call("ci_run"))["counts"]["hit"] == 1
        assert await call("ci_run", True, targets=["nothing"]) == repo.json("run", "nothing", status=2)

    drive(repo, steps)


def test_large_answers_come_in_pages_that_lose_nothing(repo):
    repo.define("[task(name = 't%d' % n, run = 'seq 20000; exit %d' % n) for n in range(400)]")

    async def steps(call, _):
        names, offset = [], 0
        while offset is not None:
            page = await call("ci_plan", offset=offset, limit=500)
            names += [task["task"] for task in page["tasks"]]
            offset = page["page"]["next_offset"]
        assert sorted(names) == sorted(f"t{n}" for n in range(400))

        await call("ci_run", targets=["t0"])
        text, page = "", {"truncated": True, "lines": "0:0"}
        while page["truncated"]:
            page = await call("ci_logs", task="t0", lines=f"{int(page['lines'].split(':')[1]) + 1}:")
            text += page["text"]
        assert text == repo.log("t0")

    drive(repo, steps)


def test_a_long_run_is_followed_and_ends_with_the_server(repo):
    repo.define("""task(name = "t", run = "echo 'test early ... FAILED'; sleep 600")""")

    async def steps(call, _):
        status = await call("ci_run", wait_s=0)
        with anyio.fail_after(120):
            while status["running"] != [{"task": "t", "failing_tests": ["early"]}]:
                status = await call("ci_status", run=status["run"], wait_s=0.1)
        assert status["status"] == (await call("ci_failures"))["status"] == "RUNNING"

    drive(repo, steps)
    assert repo.json("runs", "show")["status"] == "CANCELED"


def test_a_wrong_call_is_a_short_error_and_runs_nothing(repo):
    repo.define('task(name = "t", run = "true")')

    async def steps(call, _):
        for wrong in ({"target": ["t"]}, {"limit": 0}, {"rev": "a\0"}):
            assert (await call("ci_run", True, **wrong))["error"]["code"] == "usage"
        assert (await call("ci_run", True, rev="x" * MAX_ANSWER))["error"]["code"] == "unknown_revision"
        assert (await call("ci_status", True))["error"]["code"] == "no_runs"

    drive(repo, steps)


def test_an_error_that_ends_a_run_in_the_background_is_told(repo):
    repo.define("""task(name = "e", run = "sleep 1; echo 'task(' >e.star", outputs = ["e.star"], emits = "e.star")""")

    async def steps(call, _):
        run = (await call("ci_run", wait_s=0))["run"]
        error = await call("ci_status", True, wait_s=120)
        assert error == await call("ci_failures", True, run=run) == repo.json("run", status=2)

    drive(repo, steps)


@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
def test_an_older_client_is_served_until_an_interrupt(repo, interrupt):
    hello = {"protocolVersion": "2024-11-05", "capabilities": {}, "clientInfo": {"name": "old", "version": "1"}}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*repo.command, "mcp"], cwd=repo.path, env=repo.env, text=True, **pipes) as server:
        request = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
        print(json.dumps(request), file=server.stdin, flush=True)
        assert json.loads(server.stdout.readline())["result"]["protocolVersion"] == "2024-11-05"
        server.send_signal(interrupt)
        assert server.wait(30) == 0
