"""One file for each CI system, which has its name and declares its `SYSTEM`."""
