"""The official MCP client."""

import json
from contextlib import asynccontextmanager

import httpx
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

TOOLS = {"ci_plan", "ci_run", "ci_status", "ci_explain", "ci_failures", "ci_logs", "ci_budget"}
TOOLS |= {"ci_verdict", "ci_rerun", "ci_overview", "ci_costs"}
TOOLS |= {"ci_placement", "ci_request_placement", "ci_run_placement"}
TOOLS |= {"ci_pools", "ci_pool_jobs", "ci_pool_job"}


def on_stdio(repo):
    return Client(StdioServerParameters(command=repo.command[0], args=["mcp"], env=repo.env, cwd=repo.path))


@asynccontextmanager
async def served(site, token):
    async with (
        httpx.AsyncClient(
            headers={"Authorization": f"Bearer {token}"}, trust_env=False, verify=False, timeout=60
        ) as http,
        Client(streamable_http_client(f"{site.url}/mcp", http_client=http)) as client,
    ):
        yield client


async def called(client, tool, is_error=False, **arguments):
    answer = await client.call_tool(tool, arguments)
    assert answer.is_error == is_error, answer.content
    assert json.loads(answer.content[0].text) == answer.structured_content
    return answer.structured_content["error"]["code"] if is_error else answer.structured_content
