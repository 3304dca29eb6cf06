# Each drafted token gains `strength` on its logit before the draw. Lossy, within proven bounds.
speculate_method: inference_with_reference
speculate_max_ngram_size: 3
speculate_max_draft_token_num: 5
speculate_verify_strategy: tilt
speculate_verify_options: {strength: 1}
