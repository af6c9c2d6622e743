"""The two questions of definitions that read sources: a rule's `inspect`, and `discover`."""

import json
from typing import NamedTuple

from keyrun.define.analysis.inputs import FileSet
from keyrun.define.analysis.questions import reply
from keyrun.define.analysis.view import View
from keyrun.define.values import Invalid
from keyrun.model.ids import Digest, canonical_json, digest_of


class Analysed(NamedTuple):
    answer: object
    digest: Digest
    sets: dict[str, FileSet]


def analyse(view: View, question: str, about: str) -> Analysed:
    try:
        if question == "inspect":
            return Analysed(*reply(view, about)[1:])
        from keyrun.define.discovery.script import script

        found = script(view, *map(tuple, json.loads(about)))
        return Analysed(found, digest_of(canonical_json(found)), {})
    except RecursionError:
        hint = 'Leave the folder that has it out, with discover(exclude = ["FOLDER"]).'
        raise Invalid("a folder, a path or a manifest's value is nested too deeply", hint, "limit") from None
