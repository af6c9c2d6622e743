"""`keyrun runner`: own machines as runners."""
