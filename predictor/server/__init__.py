"""The HTTP server, and the process in which its engine runs."""
