"""Programs that rules run inside a task. Each is one file, for the task's own Python and its standard library."""
