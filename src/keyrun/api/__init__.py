"""The HTTP API: parse, check who is calling, call one operation, render."""
