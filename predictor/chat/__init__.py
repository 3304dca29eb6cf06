"""The one chat path: from messages and settings to a prompt, and from tokens to thoughts, text and calls."""
