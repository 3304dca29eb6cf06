"""Values of decode_strategy that bring their own source of drafts and their own verifier, one to a file."""
