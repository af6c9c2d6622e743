"""Other CI systems' queues of jobs, and their one-job runners."""
