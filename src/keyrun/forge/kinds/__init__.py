"""One file for each forge, which has its name and declares its `KIND`."""
