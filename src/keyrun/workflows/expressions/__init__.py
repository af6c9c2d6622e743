"""The language inside `${{ }}`, evaluated with values that may not be known."""
