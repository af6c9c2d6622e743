"""The records' schema and connection."""
