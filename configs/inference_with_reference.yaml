# Drafts are copied from the prompt and the answer so far, which suits edits, quotes and summaries.
# Under greedy search the verifier is top1, so the text is that of plain decoding.
decode_strategy: greedy_search
speculate_method: inference_with_reference
speculate_max_ngram_size: 3
speculate_max_draft_token_num: 10
