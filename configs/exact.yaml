# A draft token stands if plain decoding would have drawn it.
# For a given seed the text is that of plain decoding, whatever is drafted.
decode_strategy: sampling
speculate_method: inference_with_reference
speculate_max_ngram_size: 2
speculate_max_draft_token_num: 5
speculate_verify_strategy: exact
