"""The server's operations: from a push to a verdict on the forge."""
