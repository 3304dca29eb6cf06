# A draft token stands if it is among the top-p candidates, or if it ranks second and a window of top
# tokens follows it. This accepts more than exact does, and changes the text.
decode_strategy: sampling
top_p: 0.7
speculate_method: inference_with_reference
speculate_max_ngram_size: 2
speculate_max_draft_token_num: 5 # above the window, or the window can never fill
speculate_verify_strategy: topp_window
speculate_verify_window: 2
speculate_max_candidate_len: 5
