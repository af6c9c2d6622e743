"""What the tools on standard input and those at /mcp share: their arguments, their answers and their errors."""

import json
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Annotated, Any

from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError, UnexpectedToolError
from mcp.types import CallToolResult, InputRequiredResult, TextContent, ToolAnnotations
from pydantic import Field, ValidationError

from keyrun.mcp.pages import bounded, paged
from keyrun.model.errors import Canceled, KeyrunError, UsageError
from keyrun.model.plain import plain_error

LOG_PAGE = 16_000
FAILURE_LISTS = ("failures", "pre_existing", "flaky")
_ACTING = ("ci_run", "ci_rerun", "ci_request_placement", "ci_run_placement")

Targets = Annotated[list[str] | None, Field(description="Tasks, checks or patterns such as test:*. Default: all.")]
Rev = Annotated[str | None, Field(description="A commit, in place of the working tree.")]
Base = Annotated[str | None, Field(description="The target branch, for affected() and pre-existing failures.")]
Commit = Annotated[
    str | None,
    Field(
        pattern="^[0-9a-f]{7,64}$",
        description="The one that you pushed, so that an earlier verdict is not taken for its.",
    ),
]
RunId = Annotated[str | None, Field(description="A run's ID. Default: the latest.")]
Offset = Annotated[int, Field(ge=0, description="The `page.next_offset` of an answer that was not whole.")]
Limit = Annotated[int, Field(ge=1, le=500, description="At most this many entries.")]
Wait = Annotated[float | None, Field(ge=0, description="Answer with the status RUNNING after this many seconds.")]
PullRequest = Annotated[int | None, Field(ge=1, description="The newest version of this pull request, on the server.")]
Repo = Annotated[str | None, Field(description="The repository's name on the server, if that is not clear.")]
Rerun = Annotated[bool, Field(description="Ignore stored results for the targets.")]
LineRange = Annotated[str, Field(description="A:B, counted from 1. Either may be left out.")]
OnlyFailure = Annotated[bool, Field(description="Only the failure and its excerpt.")]


class _Server(MCPServer):
    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Context[Any, Any] | None = None
    ) -> CallToolResult | InputRequiredResult:
        """The SDK would pass over a misspelt argument, and report a wrong one in words of its own."""
        known = {tool.name: list(tool.input_schema["properties"]) for tool in await self.list_tools()}
        if name not in known:
            return _error(UsageError("usage", f'there is no tool "{name}"', f"There are: {', '.join(known)}."))
        problems = [f'there is no argument "{given}"' for given in arguments if given not in known[name]]
        if "\\u0000" in json.dumps(arguments):
            problems.append("an argument holds a null character")
        try:
            if not problems:
                return await super().call_tool(name, arguments, context)
        except ToolError as error:
            if isinstance(error, UnexpectedToolError) or not isinstance(error.__cause__, ValidationError):
                raise
            problems = [f"{each['loc'][0]}: {each['msg']}" for each in error.__cause__.errors()]
        return _error(UsageError("usage", f"{name}: {problems[0]}", f"It takes: {', '.join(known[name])}."))


def make_server(
    tools: object, on_actions: object, on_placement: object, on_pools: object, instructions: str
) -> MCPServer:
    server = _Server("keyrun", instructions=instructions, version=version("keyrun"), log_level="WARNING")
    for holder, names in (
        (tools, ("ci_plan", "ci_run", "ci_status", "ci_explain", "ci_failures", "ci_logs", "ci_budget")),
        (on_actions, ("ci_verdict", "ci_rerun", "ci_overview", "ci_costs")),
        (on_placement, ("ci_placement", "ci_request_placement", "ci_run_placement")),
        (on_pools, ("ci_pools", "ci_pool_jobs", "ci_pool_job")),
    ):
        for name in names:
            hints = ToolAnnotations(read_only_hint=name not in _ACTING, destructive_hint=name == "ci_run_placement")
            server.add_tool(getattr(holder, name), annotations=hints)
    return server


def paged_tasks(value: dict[str, Any], offset: int, limit: int) -> dict[str, Any]:
    """If there are several pages, what needs attention is on the first."""
    if "page" not in (whole := paged(value, ["tasks"], 0, limit)) and not offset:
        return whole
    ranks = {"FAILED": 0, "run": 0, "hit": 2, "PASSED": 2}
    tasks = sorted(value["tasks"], key=lambda task: (ranks.get(task.get("status") or task["state"], 1), task["task"]))
    return paged(value | {"tasks": tasks}, ["tasks"], offset, limit)


async def answer(value: Awaitable[Any], fitted: Callable[[Any], dict[str, Any]]) -> CallToolResult:
    try:
        return _result(fitted(await value))
    except Canceled:
        return _error(KeyrunError("interrupted", "interrupted", "Finished results are kept."))
    except KeyrunError as error:
        return _error(error)


def _error(error: KeyrunError) -> CallToolResult:
    return _result(bounded(plain_error(error)), is_error=True)


def _result(found: dict[str, Any], *, is_error: bool = False) -> CallToolResult:
    # A file name that is not UTF-8 holds surrogates, which the protocol cannot carry.
    text = json.dumps(found, ensure_ascii=False).encode(errors="replace").decode()
    return CallToolResult(
        content=[TextContent(type="text", text=text)], structured_content=json.loads(text), is_error=is_error
    )
