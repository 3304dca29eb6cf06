"""The one loop: schedule, draft, size, forward, verify, commit."""
