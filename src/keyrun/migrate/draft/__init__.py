"""`migrate draft`: from steps to work, from work to calls of rules, and from calls to Starlark."""
