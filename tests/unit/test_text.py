import itertools

import pytest

from keyrun.local.logs import Lines, between
from keyrun.model.units import parse_duration_ms, parse_size


def test_sizes_and_durations_as_people_write_them():
    sizes = {"4GiB": 4 << 30, "4 gib": 4 << 30, "4G": 4 << 30, "4Gi": 4 << 30, "1.5MB": 1_500_000, "0": 0}
    assert {text: parse_size(text) for text in sizes} == sizes
    durations = {"30m": 1_800_000, "1h 30m": 5_400_000, "1.5s": 1500, "250ms": 250}
    assert {text: parse_duration_ms(text) for text in durations} == durations


@pytest.mark.parametrize("text", ["", "-1", "1,5G", "4 parsecs", "1e9", "nan"])
@pytest.mark.parametrize("parse", [parse_size, parse_duration_ms])
def test_anything_else_is_refused(parse, text):
    with pytest.raises(ValueError, match="is not a"):
        parse(text)


def test_line_ranges_do_not_depend_on_where_chunks_end():
    log = b"one\n\nthree\nfour"
    for size, first, last in itertools.product(range(1, 17), range(1, 6), [1, 2, 3, 4, 5, None]):
        if last is None or first <= last:
            chunks = [log[start : start + size] for start in range(0, len(log), size)]
            expected = b"".join(log.splitlines(keepends=True)[first - 1 : last])
            assert b"".join(between(chunks, Lines(first, last))) == expected
