"""Published kinds of draft head: their acceptance beside the code that trained them, and their speed."""
