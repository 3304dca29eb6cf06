"""A draft head: its file, its maths and its use in a step."""
