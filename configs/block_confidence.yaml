# For a model trained to fill in masks: keeps the leading tokens of each block that it is sure of. Lossy.
model_name_or_path: OpenGVLab/SDLM-3B-D4
decode_strategy: block_confidence
temperature: 0
n_future_tokens: 4
confidence_threshold: 0.5
confidence_measure: prob_conf
