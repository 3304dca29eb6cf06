"""Finding a model, and reading its files in each format."""
