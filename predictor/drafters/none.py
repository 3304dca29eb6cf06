"""Plain decoding. The other speculation options are accepted, so that one flag turns them all off."""

from predictor.drafters._entry import DrafterEntry

ENTRY = DrafterEntry(lambda _: None, takes_draft_model=True, keeps_memory=True)
