"""What the manual names exists: links, commands, flags, variables, tools and metrics."""

import re
from itertools import takewhile

import click
import pytest

from keyrun.cli.commands import keyrun
from tests.support.prepare import CHECKOUT

DOCS = CHECKOUT / "docs"
PAGES = {path: path.read_text() for path in [CHECKOUT / "README.md", *sorted(DOCS.rglob("*.md"))]}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z_-]*")
OTHER_TOOLS_FLAGS = """
    --all-features --all-targets --bazelrc --build-arg --cache-from --cache-to --chown --doc --fix --format --hash
    --layers --lib --no-fail-fast --offline --package --privileged --registries-conf --shard --target --testrunner
    --vendor_dir
"""


def prose(text):
    return FENCED.sub("", text)


def spans(text):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(text))]


def shell_lines(text):
    blocks = (body for kind, body in FENCED.findall(text) if kind in ("sh", "console", "yaml", "ini"))
    return [line.partition(" #")[0] for body in blocks for line in body.replace("\\\n", " ").splitlines()]


def links(text):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]+`", "", prose(text))) if "://" not in link]


def anchors(text):
    headings = re.findall(r"^#+ (.*)", prose(text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(command=keyrun, path=()):
    yield path, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), (*path, name))


COMMANDS = dict(commands())


def flags(command):
    return {"--help"}.union(*({*param.opts, *param.secondary_opts} for param in command.params))


def mistakes(call):
    """`call` is what follows `keyrun`. A word such as `add\\|remove` stands for each of them."""
    call = re.sub(r"^-C \S+ ", "", call.partition(" -- ")[0])
    paths = [()]
    for word in takewhile(re.compile(r"[a-z][a-z\\|-]*").fullmatch, call.split()):
        if isinstance(COMMANDS[paths[0]], click.Group):
            paths = [(*paths[0], name) for name in word.split("\\|")]
        if unknown := [" ".join(path) for path in paths if path not in COMMANDS]:
            return unknown
    return sorted(set(FLAG.findall(call)).difference(*(flags(COMMANDS[path]) for path in paths)))


def calls(text):
    """Those that start with `keyrun`, and in prose also those that start with a command's name."""
    for line in shell_lines(text) + spans(text):
        yield from re.findall(r"(?:^|[\s(]|bin/)keyrun ((?:(?!&&| \| |\)).)*)", line)
    for span in spans(text):
        if " " in span and (span.split()[0],) in COMMANDS:
            yield span


def code_in(*folders):
    return "\n".join(path.read_text() for folder in folders for path in (CHECKOUT / folder).rglob("*.py"))


def wrong(find):
    return [(str(path.relative_to(CHECKOUT)), each) for path, text in PAGES.items() for each in find(path, text)]


def test_every_link_leads_to_a_file_and_a_heading():
    def broken(path, text):
        for link in links(text):
            name, _, anchor = link.partition("#")
            target = (path.parent / name).resolve() if name else path
            if not target.exists() or (anchor and anchor not in anchors(PAGES[target])):
                yield link

    assert wrong(broken) == []


def test_the_index_lists_every_page():
    listed = {DOCS / link for link in links(PAGES[DOCS / "README.md"])}
    assert {path for path in PAGES if path.name != "README.md"} - listed == set()


@pytest.mark.parametrize(
    ("call", "found"),
    [
        ("rnu", ["rnu"]),
        ("repo add\\|ad NAME", ["repo ad"]),
        ("-C DIR plan test --jobs 2", ["--jobs"]),
        ("cache exec --scope S -- make --jobs", []),
    ],
)
def test_a_mistaken_call_is_noticed(call, found):
    assert [mistakes(each) for each in calls(f"Type `keyrun {call}`.")] == [found]


def test_every_command_exists_and_takes_the_flags_that_it_is_shown_with():
    assert wrong(lambda _, text: [(call, found) for call in calls(text) if (found := mistakes(call))]) == []


def test_every_flag_that_stands_alone_exists():
    known = set(FLAG.findall(OTHER_TOOLS_FLAGS + code_in("benchmarks"))).union(*map(flags, COMMANDS.values()))
    alone = (span for text in PAGES.values() for span in spans(text) if span.startswith("--"))
    assert {flag for span in alone for flag in FLAG.findall(span)} - known == set()


def test_the_reference_names_every_command():
    words = {word for span in spans(PAGES[DOCS / "commands.md"]) for word in re.findall(r"[a-z-]+", span)}
    shown = (path for path, command in COMMANDS.items() if 0 < len(path) < 3 and not command.hidden)
    assert [path for path in shown if path[-1] not in words] == []


def test_every_variable_tool_and_metric_exists():
    code = code_in("src", "tests", "benchmarks")
    names = re.compile(r"\b(?:KEYRUN_[A-Z_]*[A-Z]|ci_[a-z_]+|keyrun_[a-z_]+)\b")
    metrics = {f"keyrun_{name}" for name in re.findall(r'\("(\w+)", "', code)}
    known = set(names.findall(code)) | metrics
    assert (
        wrong(lambda _, text: [name for name in names.findall(text) if name.removesuffix("_total") not in known]) == []
    )


def test_the_manual_and_the_code_name_only_files_of_each_other_that_exist():
    paths = re.compile(r"(?<![\w/])(?:(?:benchmarks|tests/\w+)/[\w/]+\.py|scripts/\w+)")
    assert wrong(lambda _, text: [path for path in paths.findall(text) if not (CHECKOUT / path).exists()]) == []
    assert [page for page in re.findall(r"docs/[a-z/-]+\.md", code_in("src")) if CHECKOUT / page not in PAGES] == []
