"""A test runner in a few lines of bash."""

# Each file in cases/ is a test, which fails with its own text and with what differs from run to run.
CASES = r"""
cd cases; status=0
{ echo '<testsuite name="cases">'
  for name in *; do
    echo "<testcase classname=\"cases\" name=\"$name\">"
    grep -q bad "$name" && status=1 && echo "<failure message=\"$(cat "$name") after 0.$RANDOM s at 0x$RANDOM\"/>"
    echo '</testcase>'
  done
  echo '</testsuite>'
} > ../report.xml
exit $status
"""
