"""The MCP server: the same operations and values as the command line, for coding agents."""
