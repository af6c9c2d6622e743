"""Reading shell text: its commands, and how a place in it is quoted."""

import re
import shlex
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

Quoting = Literal["bare", "double", "single", "verbatim", "comment", "arithmetic"]

_BASH = Language(tree_sitter_bash.language())
_WRAPPERS = ("sudo", "env", "time", "exec", "command", "nohup", "nice", "xargs", "xvfb-run", "timeout", "retry")
_WRAPPERS_OWN = re.compile(r"-.*|\w+=.*|\d+[smh]?")
_LEADING_VARIABLE = re.compile(r"^(?:\$\{\w+\}|\$\w+/)(?=.)")
_EXPANDS = ("expansion", "simple_expansion", "command_substitution", "process_substitution", "arithmetic_expansion")
_QUOTING: dict[str, Quoting] = {
    "string": "double",
    "raw_string": "single",
    "ansi_c_string": "verbatim",
    "comment": "comment",
    "command_substitution": "bare",
    "arithmetic_expansion": "arithmetic",
}
_CHANGE_THE_SHELL = {"cd", "pushd", "popd", "set", "shopt", "source", ".", "exit", "exec", "eval", "trap", "umask"}


class Command(NamedTuple):
    words: tuple[str, ...]
    """Unquoted, with variables as they are written, and without wrappers such as sudo."""
    row: int
    """From 0."""
    text: str

    @property
    def program(self) -> str:
        """`python -m pip` is pip, and `${BIN}pip3` too."""
        name = _LEADING_VARIABLE.sub("", self.words[0]).rpartition("/")[2]
        return self.words[2] if self._is_module(name) else re.sub(r"^(python|pip)[\d.]+$", r"\1", name)

    @property
    def arguments(self) -> tuple[str, ...]:
        return self.words[3 if self._is_module(self.words[0]) else 1 :]

    @property
    def line(self) -> str:
        return " ".join((self.program, *self.arguments))

    def _is_module(self, name: str) -> bool:
        return len(self.words) > 2 and self.words[1] == "-m" and bool(re.search(r"python[\d.]*$", name))


class Appended(NamedTuple):
    """`echo TEXT >> $FILE`."""

    text: str
    """As one word of shell."""
    variable: str


def commands(script: str) -> list[Command]:
    found = []
    for node in _walk(_root(script)):
        if node.type == "command" and (words := _unwrapped([_word(each) for each in _words_of(node)])):
            found.append(Command(words, node.start_point[0], _text(node)))
    return found


def plain_commands(script: str) -> list[Command] | None:
    """If it is nothing but commands whose words are all spelled out."""
    root = _root(script)
    if root.has_error or not all(each.type == "command" for each in _statements(root)):
        return None
    if any(node.type in (*_EXPANDS, "variable_assignment") or "redirect" in node.type for node in _walk(root)):
        return None
    return commands(script)


def stands_alone(script: str) -> bool:
    """Whether other steps can follow it in one shell. A failing `a && b` would not even stop them."""
    root = _root(script)
    is_simple = all(map(_is_simple, _statements(root))) and not any(each.type == "&" for each in root.children)
    return (
        is_simple
        and not root.has_error
        and not any(each.program in _CHANGE_THE_SHELL or "$" in each.words[0] for each in commands(script))
    )


def has_pipe(script: str) -> bool:
    return any(node.type == "pipeline" for node in _walk(_root(script)))


def variables(script: str) -> set[str]:
    read = (node for node in _walk(_root(script)) if node.type == "variable_name")
    return {_text(node) for node in read if node.parent and node.parent.type != "variable_assignment"}


def quoting_at(script: str, offset: int) -> Quoting:
    start = len(script[:offset].encode(errors="replace"))
    node = _root(script).descendant_for_byte_range(start, start + 1)
    while node:
        if node.type == "heredoc_body" and node.parent:
            mark = next((_text(each) for each in node.parent.children if each.type == "heredoc_start"), "")
            return "verbatim" if re.search(r"""['"\\]""", mark) else "double"
        if node.type in _QUOTING:
            return _QUOTING[node.type]
        node = node.parent
    return "bare"


def split_appends(script: str) -> tuple[str, list[Appended]]:
    """The script without the statements at its end that each echo one word to a file that a variable names."""
    found: list[Appended] = []
    source = script.encode(errors="replace")
    for statement in reversed(_statements(_root(script))):
        parts = statement.named_children
        if statement.type != "redirected_statement" or len(parts) != 2 or parts[0].type != "command":
            break
        words, target = _words_of(parts[0]), re.fullmatch(r'>>\s*"?\$\{?(\w+)\}?"?', _text(parts[1]))
        said = source[words[1].start_byte : words[-1].end_byte].decode() if len(words) > 1 else ""
        if not target or _text(words[0]) != "echo" or len(_split(re.sub(r"\$\([^()]*\)", "", said))) != 1:
            break
        found.insert(0, Appended(said, target[1]))
        script = source[: statement.start_byte].decode()
    return script.rstrip(), found


def _is_simple(node: Node) -> bool:
    if node.type in ("pipeline", "redirected_statement"):
        return all("redirect" in each.type or _is_simple(each) for each in node.named_children)
    return node.type == "command"


@lru_cache(256)
def _root(script: str) -> Node:
    return Parser(_BASH).parse(script.encode(errors="replace")).root_node


def _walk(root: Node) -> Iterator[Node]:
    waiting = [root]
    while waiting:
        yield (node := waiting.pop())
        waiting += reversed(node.named_children)


def _statements(root: Node) -> list[Node]:
    return [each for each in root.named_children if each.type != "comment"]


def _words_of(command: Node) -> list[Node]:
    return [*command.children_by_field_name("name"), *command.children_by_field_name("argument")]


def _text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def _word(node: Node) -> str:
    return words[0] if len(words := _split(_text(node))) == 1 else _text(node)


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return []


def _unwrapped(words: list[str]) -> tuple[str, ...]:
    while words and words[0] in _WRAPPERS and words[:2] != ["command", "-v"]:
        words = words[1:]
        while words and _WRAPPERS_OWN.fullmatch(words[0]):
            words = words[1:]
    return tuple(words)
