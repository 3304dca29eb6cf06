"""GGUF files of real models' shapes with random weights, which llama.cpp loads too."""
