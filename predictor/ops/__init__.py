"""The Python face of each custom op, and its plain Paddle twin."""
