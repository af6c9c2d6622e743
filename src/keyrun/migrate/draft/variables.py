"""Expressions become variables. Their values never become part of a script's text."""

import re
import shlex

from keyrun.migrate import shell
from keyrun.migrate.draft.work import Code, Env, Unmatched
from keyrun.workflows.document import Node
from keyrun.workflows.expressions.evaluate import Scope
from keyrun.workflows.expressions.templates import fill, pieces_as_written, template
from keyrun.workflows.expressions.values import ExpressionError, Value, causes_of, text

NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)

_COMMIT = ("github.sha", "github.event.head_commit.id")
_MEANS_MORE = {
    "bare": r"""[;&|<>()$`"'\\\n{}]|(?:^|\s)[~#]""",
    "double": r"""[$`"\\]""",
    "single": "'",
    "arithmetic": r"\D",
}


def known(node: Node, scope: Scope) -> str:
    return _as_text(node.value(scope))


def _as_text(value: Value) -> str:
    if causes := sorted(causes_of(value)):
        if secret := next((cause for cause in causes if cause.lower().startswith(("secrets", "github.token"))), None):
            raise Unmatched(f"it needs {secret}, and only an open task on a protected branch has secrets")
        raise Unmatched(f"it needs {causes[0]}, which only a run on GitHub has")
    return text(value)


class Variables:
    def __init__(self, env: Env) -> None:
        self._env = env
        self.set_by_steps: dict[str, str] = {}
        """By the expression that reads it, in lower case: a variable of the task's shell."""

    def holding(self, wish: str, value: str | Code) -> str:
        """The name of one of the task's variables."""
        stem = re.sub(r"[^A-Z0-9]+", "_", wish.upper()).strip("_")
        names = (stem, *(f"{stem}_{number}" for number in range(2, len(self._env) + 3)))
        return next(name for name in names if self._env.setdefault(name, value) == value)

    def in_script(self, source: str, scope: Scope) -> str:
        pieces = pieces_as_written(source)
        skeleton, offsets = "", []
        for number, piece in enumerate(pieces):
            offsets.append(len(skeleton))
            skeleton += "EXPRESSION" if number % 2 else piece
        for number in range(1, len(pieces), 2):
            quoting = shell.quoting_at(skeleton, offsets[number])
            if quoting == "comment":
                pieces[number] = " ".join(pieces[number].split())
                continue
            name = self._of_expression(pieces[number], scope)
            value = self._env.get(name)
            is_reassigned = re.search(rf"\b{name}\+?=|\b(?:for|read|unset) .*\b{name}\b", skeleton)
            if is_reassigned and value is not None:
                name = self.holding(f"ENV_{name}", value)
            is_read_again = re.search(r"\b(?:eval|(?:ba|z)?sh -\w*c) [^\n]*$", skeleton[: offsets[number]])
            if is_read_again and (value is None or (isinstance(value, str) and re.search(_MEANS_MORE["bare"], value))):
                quoting = "verbatim"
            is_first = re.search(r"(?:^|[\n;&|(])\s*$", skeleton[: offsets[number]])
            is_code = isinstance(value, str) and (
                re.search(_MEANS_MORE.get(quoting, ""), value) or (is_first and re.match(r"\w+=", value))
            )
            if quoting == "verbatim" or is_code or re.search(r"[\\$]$", pieces[number - 1]):
                raise Unmatched(
                    f"${{{{ {pieces[number].strip()} }}}} would have to be pasted into its text as shell code"
                )
            pieces[number] = f"'\"${{{name}}}\"'" if quoting == "single" else f"${{{name}}}"
        return "".join(pieces)

    def value_of(self, node: Node, scope: Scope) -> str | Code | None:
        """None if only the task's shell can know it."""
        pieces = pieces_as_written(node.text())
        expressions = [piece.strip().lower() for piece in pieces[1::2]]
        if len(expressions) == 1 and expressions[0] in _COMMIT and not pieces[0] + pieces[2]:
            return Code("stamp", "commit")
        return None if any(each in self.set_by_steps or each in _COMMIT for each in expressions) else known(node, scope)

    def as_word(self, node: Node, scope: Scope) -> str:
        pieces = enumerate(pieces_as_written(node.text()))
        return "".join(
            f'"${self._of_expression(piece, scope)}"' if n % 2 else piece and shlex.quote(piece) for n, piece in pieces
        )

    def _of_expression(self, written: str, scope: Scope) -> str:
        if (written := written.strip()).lower() in self.set_by_steps:
            return self.set_by_steps[written.lower()]
        if written.lower() in _COMMIT:
            return self.holding("COMMIT", Code("stamp", "commit"))
        try:
            value = _as_text(fill(template(f"${{{{{written}}}}}"), scope))
        except ExpressionError as error:
            raise Unmatched(f"an expression in it fails: {error}") from None
        if (
            written.startswith("env.")
            and self._env.get(name := written.removeprefix("env.")) == value
            and NAME.fullmatch(name)
        ):
            return name
        return self.holding(written if re.fullmatch(r"[a-z][\w.-]*", written, re.ASCII) else "EXPRESSION", value)
