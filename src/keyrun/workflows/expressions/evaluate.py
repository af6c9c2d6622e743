"""Works out a tree's value. An unknown operand makes the result unknown only where it could change it."""

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from keyrun.workflows.expressions.functions import FUNCTIONS, bounded
from keyrun.workflows.expressions.syntax import Tree
from keyrun.workflows.expressions.values import (
    FAILING_IF_REACHED,
    MAX_OPTIONS,
    ExpressionError,
    Partial,
    Unknown,
    Value,
    causes_of,
    either,
    folded,
    is_primitive,
    member,
    number,
    order,
    text,
    truth,
    unknown,
)

_COMPARISONS = {"==": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_TESTS = ("contains", "startswith", "endswith")


@dataclass(frozen=True)
class Scope:
    contexts: Mapping[str, Value] = field(default_factory=dict)
    """By name in lower case. One that is left out is unknown."""
    status: Mapping[str, Value] = field(default_factory=dict)
    """What success(), failure() and cancelled() give. Likewise."""

    def having(self, **contexts: Value) -> "Scope":
        return replace(self, contexts={**self.contexts, **contexts})


class _Filtered(list[Value]):
    """What `*` gives. An index then applies to each item."""


def evaluate(tree: Tree, scope: Scope) -> Value:
    match tree.kind, tree.name:
        case "constant", _:
            return tree.value
        case "context", name:
            return scope.contexts.get(name, Partial(name))
        case "operator", "&&" | "||":
            return _chain(tree, scope)
        case "call", "case":
            return _case(tree.operands, scope)
    operands = [evaluate(operand, scope) for operand in tree.operands]
    match tree.kind, tree.name:
        case "index", _:
            return _index(*operands)
        case "star", _:
            return over_options(_star, operands)
        case "operator", "!":
            return _negated(operands[0])
        case "operator", "!=":
            return _negated(_test("==", *operands))
        case "operator", sign:
            return _test(sign, *operands)
        case _, "always":
            return True
        case _, "success" | "failure" | "cancelled":
            return scope.status.get(tree.name, _yes_or_no(frozenset({f"{tree.name}()"})))
        case _, "hashfiles":
            return unknown("hashFiles()")
    bounded(operand for operand in operands if isinstance(operand, str))
    return _test(tree.name, *operands) if tree.name in _TESTS else over_options(FUNCTIONS[tree.name], operands)


def over_options(function: Callable[..., Value], arguments: Sequence[Value]) -> Value:
    """The function's result for every value that the arguments can have, if those can be listed."""
    causes = causes_of(list(arguments))
    if not causes:
        return function(*arguments)
    choices = [each.options if isinstance(each, Unknown) and not each.others else (each,) for each in arguments]
    if math.prod(map(len, choices)) > MAX_OPTIONS or any(causes_of(list(choice)) for choice in choices):
        return Unknown(causes)
    results = []
    for chosen in itertools.product(*choices):
        try:
            results.append(function(*chosen))
        except ExpressionError:
            # Options are not tied to their conditions, so this set of them may never occur.
            results.append(Unknown(causes))
    return either(results, causes)


def _yes_or_no(causes: frozenset[str]) -> Value:
    return either((True, False), causes)


def _negated(value: Value) -> Value:
    known = truth(value)
    return _yes_or_no(causes_of(value)) if known is None else not known


def _chain(tree: Tree, scope: Scope) -> Value:
    """The first operand that settles it, or else the last."""
    settles = tree.name == "||"
    perhaps: list[Value] = []
    for operand in tree.operands:
        value = _evaluate_if_reached(operand, scope, surely=not perhaps)
        if truth(value) is settles or operand is tree.operands[-1]:
            break
        if isinstance(value, Unknown) and truth(value) is None:
            options = tuple(option for option in value.options if truth(option) is settles)
            perhaps.append(Unknown(value.causes, options, value.others & {settles}))
    return either([*perhaps, value], frozenset()) if perhaps else value


def _case(operands: Sequence[Tree], scope: Scope) -> Value:
    perhaps: list[Value] = []
    causes: frozenset[str] = frozenset()
    chosen = operands[-1]
    for condition, result in zip(operands[::2], operands[1::2], strict=False):
        holds = _evaluate_if_reached(condition, scope, surely=not perhaps)
        if not isinstance(holds, bool | Unknown):
            raise ExpressionError("a condition of case() is neither true nor false")
        if truth(holds):
            chosen = result
            break
        if truth(holds) is None:
            causes |= causes_of(holds)
            perhaps.append(_evaluate_if_reached(result, scope, surely=False))
    value = _evaluate_if_reached(chosen, scope, surely=not perhaps)
    return either([*perhaps, value], causes) if perhaps else value


def _evaluate_if_reached(tree: Tree, scope: Scope, *, surely: bool) -> Value:
    try:
        return evaluate(tree, scope)
    except ExpressionError as error:
        if surely:
            raise
        return unknown(f"{FAILING_IF_REACHED} ({error})")


def _index(holder: Value, key: Value) -> Value:
    if isinstance(holder, Unknown) and holder.others:
        return Unknown(holder.causes | causes_of(key))
    if isinstance(holder, Unknown):
        return either((_index(option, key) for option in holder.options), holder.causes)
    if isinstance(key, Unknown):
        if key.others:
            return Unknown(key.causes)
        return either((_index(holder, option) for option in key.options), key.causes)
    if isinstance(holder, _Filtered):
        return _Filtered(_index(item, key) for item in holder if _has(item, key))
    if not _has(holder, key):
        return None
    return (
        holder[int(number(key))]
        if isinstance(holder, list)
        else member(holder, text(key))
        if isinstance(holder, dict)
        else None
    )


def _has(holder: Value, key: Value) -> bool:
    if isinstance(holder, list):
        return 0 <= number(key) < len(holder)
    if isinstance(holder, dict) and is_primitive(key):
        return isinstance(holder, Partial) or text(key) in holder or folded(text(key)) in map(folded, holder)
    return False


def _star(holder: Value) -> Value:
    found = _Filtered()
    for each in holder if isinstance(holder, _Filtered) else [holder]:
        found += each.values() if isinstance(each, dict) else each if isinstance(each, list) else ()
    return found


def _test(name: str, left: Value, right: Value) -> Value:
    causes = causes_of([left, right])
    if causes and (settled := _by_shape(name, left, right)) is not None:
        return settled
    function = FUNCTIONS.get(name) or (lambda one, other: _COMPARISONS[name](order(one, other), 0))
    result = over_options(function, (left, right))
    return _yes_or_no(causes) if isinstance(result, Unknown) else result


def _by_shape(name: str, left: Value, right: Value) -> bool | None:
    """What follows from the little that is known, such as that a person's login does not end in [bot]."""
    if name == "contains" and isinstance(left, list):
        matches = {truth(_test("==", item, right)) for item in left}
        return True if True in matches else None if None in matches else False
    if name == "==" and isinstance(right, Unknown):
        left, right = right, left
    if name == "==" and isinstance(left, Partial) != isinstance(right, Partial) and not isinstance(left, Unknown):
        return False
    if not (isinstance(left, Unknown) and (left.prefix or left.lacks) and isinstance(right, str)):
        return None
    prefix, other = folded(left.prefix), folded(right)
    if name in ("==", *_TESTS) and any(folded(lacking) in other for lacking in left.lacks):
        return False
    if name == "==" and not (other and other.startswith(prefix)):
        return False
    if name == "startswith":
        return True if prefix.startswith(other) else None if other.startswith(prefix) else False
    return True if name == "contains" and other in prefix else None
