"""What failed and whose fault it is, from logs, reports and history. No I/O."""
