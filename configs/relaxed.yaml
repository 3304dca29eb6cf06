# TensorRT-LLM's rule: a draft token stands if it is among the best, and nearly as likely. Lossy.
speculate_method: inference_with_reference
speculate_max_ngram_size: 3
speculate_max_draft_token_num: 5
speculate_verify_strategy: relaxed
speculate_verify_options: {relaxed_topk: 10, relaxed_delta: 0.6}
