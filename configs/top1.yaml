# A draft token stands if it is the model's most likely one.
# Under greedy search the text is that of plain decoding. Under sampling it leans to the top token.
decode_strategy: greedy_search
speculate_method: inference_with_reference
speculate_max_ngram_size: 2
speculate_max_draft_token_num: 5
speculate_verify_strategy: top1
