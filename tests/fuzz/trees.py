"""A repository in memory, planned by the real discovery and rules in this process."""

import json
from functools import cache
from unittest.mock import patch

import starlark

from keyrun.define import DISCOVERED, interpreter, messages
from keyrun.define.analysis.view import Memory
from keyrun.define.declarations import Declarations
from keyrun.define.tree import DefinitionsTree, Surroundings
from keyrun.model.errors import Location
from keyrun.model.files import FILE, FOLDER
from keyrun.model.ids import digest_of
from keyrun.plan.inputs import Selector
from tests.fuzz.mutation import as_bytes, files_in


class Objects:
    def __init__(self, files):
        self._objects = {}
        self.root = self._add({tuple(path.split("/")): data for path, data in files.items()})

    def _add(self, files):
        entries = {}
        for name in sorted({path[0] for path in files}):
            below = {path[1:]: data for path, data in files.items() if path[0] == name}
            entries[name] = (FILE, self._put(below[()])) if () in below else (FOLDER, self._add(below))
        return self._put(entries)

    def _put(self, content):
        self._objects[git_id := digest_of(repr(content).encode())[:40]] = content
        return git_id

    def read(self, git_id):
        return self._objects[git_id]

    entries = read

    def read_all(self, ids):
        return list(map(self.read, ids))

    def load_trees(self, _):
        pass

    def contents(self, files):
        return ([self.read(file.content)] for file in files)


def tree_of(files):
    objects = Objects(files)
    return DefinitionsTree(
        Selector(objects, objects.root), Surroundings(objects, objects, "", cache(lambda: Memory({})))
    )


def discovered(files):
    """The names of the tasks. Starlark would wrap an error of Python's, so that is raised again."""
    tree, raised = tree_of(files), []

    def ask(question, about):
        try:
            return json.loads(json.dumps(tree.answer(question, about)))
        except Exception as error:
            raised.append(error)
            raise

    def send(declared=(), **_):
        for what, path, line, arguments in json.loads(json.dumps(declared)):
            declarations.add(what, Location(path, line), arguments)

    declarations = Declarations(emitted=False)
    with patch.multiple(interpreter, ask=ask, send=send):
        evaluator = interpreter.Interpreter()
        try:
            evaluator.evaluate(DISCOVERED, ask("discover", "[[], []]")[0])
        except starlark.StarlarkError as error:
            raise raised[0] if raised else messages.from_starlark(str(error), DISCOVERED) from None
        else:
            evaluator.flush()
        finally:
            vars(evaluator).clear()  # its modules hold it, in a cycle that Python cannot see
    return list(declarations.definitions(dict).tasks)


def tree_in(data):
    """Git allows no other paths."""
    files = files_in(data.decode(errors="surrogateescape"))
    names = {path: path.split("/") for path in files if "\0" not in path and len(path) < 200}
    return {path: as_bytes(files[path]) for path, parts in names.items() if not {"", ".", ".."} & {*parts}}
