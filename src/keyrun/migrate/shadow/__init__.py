"""`migrate shadow`: keyrun beside GitHub Actions, until their verdicts can be trusted to agree."""
