# SGLang's rule, and lenience: a draft token's chance is divided by threshold_acc. Lossy when sampling.
speculate_method: inference_with_reference
speculate_max_ngram_size: 3
speculate_max_draft_token_num: 5
speculate_verify_strategy: threshold
speculate_verify_options: {threshold_acc: 0.5}
