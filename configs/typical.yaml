# Medusa's rule: a draft token stands if it is likely enough for the row's entropy. Lossy when sampling.
speculate_method: inference_with_reference
speculate_max_ngram_size: 3
speculate_max_draft_token_num: 5
speculate_verify_strategy: typical
speculate_verify_options: {posterior_threshold: 0.09, posterior_alpha: 0.3}
