"""Models in GGUF files. All but `checkpoint` and `vocabulary` need the optional gguf package."""
