"""The cache for other tools: their protocols over one core, on a server and in a job's gateway."""
