# The default. Guesses from the prompt, the references, the answer so far and earlier answers go into one tree.
# For a given seed the text is that of plain decoding.
speculate_method: auto
speculate_draft_policy: cost
speculate_verify_strategy: exact
