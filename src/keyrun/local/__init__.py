"""The operations of one machine. Each is one function that returns a dataclass."""
