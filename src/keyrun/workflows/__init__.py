"""GitHub Actions workflows, as data. No I/O."""
