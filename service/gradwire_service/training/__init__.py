"""Training over the store: at once, or as a job in a process of its own."""
