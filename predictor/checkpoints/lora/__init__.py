"""LoRA adapters, with one reader for each program that saves them."""
