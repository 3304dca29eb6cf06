"""Safetensors that AWQ, GPTQ, compressed-tensors or FP8 quantized."""
