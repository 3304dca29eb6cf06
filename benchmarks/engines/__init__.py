"""One adapter for each engine. Each is imported only inside its own worker process."""
