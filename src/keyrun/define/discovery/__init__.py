"""Finding a tree's projects. Each ecosystem has one file, whose `discover` gives calls to the rule library."""
