import pytest

from keyrun.define.analysis.docker.context import ignore_rules, is_ignored
from keyrun.define.analysis.docker.stages import may_fetch, needed_stages
from keyrun.define.analysis.docker.syntax import UNKNOWN, dockerfile, expand
from keyrun.model.errors import DefinitionError


def stages(text, target="", **arguments):
    return needed_stages(dockerfile(text, "Dockerfile"), arguments, target, "amd64")


def sources(text, **arguments):
    return [source for stage in stages(text, **arguments) for group in stage.sources for source in group]


@pytest.mark.parametrize(
    "text",
    [
        "FROM scratch\nCOPY a b /to\n",
        "# one\n\n  from scratch\n\tcopy --chown=1:1 --link a \\  \n  # two\n\n  b /to",
        '# escape=`\nFROM scratch\nADD ["a", `\n "b", "/to"]\n',
        "FROM scratch\nRUN <<A cat - <<-'B'\nCOPY no /\nA\n\tFROM no\n\tB\nCOPY a b <<C /to/\n# text\nC\n",
        "FROM scratch\nRUN cat << END\nprose\nEND\nCOPY a b /to",
        'FROM scratch\nRUN echo "<<A" $((1 << 2)) <<<x\nCOPY a /to\nRUN --mount=type=bind,src=b,target=/b true\n',
        "ARG ONE=a\nFROM scratch AS s\nENV TWO b\nFROM s\nARG ONE\nCOPY ${ONE} ${TWO:-c} /to\n",
        "FROM scratch AS no\nCOPY no /\nFROM scratch AS Used\nCOPY b /\nFROM scratch\nCOPY a /\nCOPY --from=used x /",
        "FROM scratch AS s\nARG ONE=a\nFROM s\nCOPY ${ONE:-no} b /to\n",
        "FROM scratch AS s\nONBUILD COPY --link b /\nFROM s AS t\nFROM t\nCOPY a /\nONBUILD ADD no /\n",
    ],
)
def test_spellings_of_the_same_sources(text):
    assert sources(text) == ["a", "b"]


def test_bases_follow_arguments_and_the_target():
    text = "ARG V=1\nFROM one:$V AS first\nFROM --platform=linux/arm64 two-$TARGETARCH\nCOPY --from=three:3 a b\n"
    assert [stage.images for stage in stages(text)] == [[("two-amd64", "linux/arm64"), ("three:3", "")]]
    assert [stage.images for stage in stages(text, "first", V="2")] == [[("one:2", "")]]
    for flag, platform in {"$ON": "linux/arm64", "$BUILDPLATFORM": "", "linux/$TARGETARCH": ""}.items():
        assert stages(f"ARG ON=linux/arm64\nFROM --platform={flag} one")[0].images == [("one", platform)]


@pytest.mark.parametrize(
    ("word", "expanded"),
    [
        ("'$A'\"$A\"\\$A", "$Aa$A"),
        ("${EMPTY:-x}${EMPTY-y}${NONE-$A}", "xa"),
        ("${A:+x}${NONE:+y}", "x"),
        ("$NONE", UNKNOWN),
        ("${A%a}", UNKNOWN),
    ],
)
def test_variables(word, expanded):
    assert expand(word, {"A": "a", "EMPTY": ""}) == expanded


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("", 1),
        ("# escape=x\nFROM a", 1),
        ("\nCOPY a b\nFROM a", 2),
        ("FROM a b", 1),
        ("FROM a\nONBUILD FROM b", 2),
        ("FROM a\nONBUILD", 2),
        ("FROM a\nRUN x \\\n y\nnonsense", 4),
        ("FROM a\n\nRUN <<END\nnever\n", 3),
    ],
)
def test_a_mistake_has_its_line(text, line):
    with pytest.raises(DefinitionError) as raised:
        dockerfile(text, "a/Dockerfile")
    assert (raised.value.at.path, raised.value.at.line) == ("a/Dockerfile", line)


@pytest.mark.parametrize(
    ("patterns", "ignored", "kept"),
    [
        ("*.md", "a.md a.md/b", "d/a.md"),
        ("/d/ \n#x", "d/a d", "e/d #x"),
        ("**/*.go", "a.go d/e/a.go", "a.got"),
        ("d/**/x\ne/**", "d/x d/a/b/x e/a", "d/ax e"),
        ("*/t?mp*", "a/temp a/tamper/b", "temp a/b/temp"),
        ("*.md\n!README*.md\nREADME-secret.md", "a.md README-secret.md", "README.md"),
        ("*\n!d/keep", "a d/other .hidden", "d/keep d/keep/a"),
        ("[a-c]\n[^x]y\n\\*\n./p/../q", "b zy * q", "d xy p"),
        (".", "", "a"),
        ("[\\--9]", "5", "a"),
    ],
)
def test_dockerignore(patterns, ignored, kept):
    rules = ignore_rules(patterns, ".dockerignore")
    assert [path for path in f"{ignored} {kept}".split() if is_ignored(rules, path)] == ignored.split()


def test_a_broken_pattern_has_its_line():
    with pytest.raises(DefinitionError) as raised:
        ignore_rules("fine\n[open\n", ".dockerignore")
    assert raised.value.at.line == 2


@pytest.mark.parametrize(
    ("script", "fetches"),
    [
        ("set -e; A=1 mkdir /a && /bin/chmod 755 /a 2>&1 | tee log", False),
        ("if [ -d /a ]; then echo $(id -u); fi", False),
        ("mkdir /a && apk add b", True),
        ("echo $(curl x)", True),
        ("./install", True),
    ],
)
def test_only_plain_commands_are_taken_to_stay_offline(script, fetches):
    assert may_fetch(script, has_base=True) == fetches
