"""What the rule library needs to know about a tree: imports, manifests and lockfiles."""
