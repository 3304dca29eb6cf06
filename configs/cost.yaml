# Times the passes as it runs, and verifies only the draft tokens that pay for their rows. That may be none.
speculate_method: auto
speculate_draft_policy: cost
speculate_max_draft_token_num: 32 # only a cap
