"""The architectures, one to a file. A file that defines `FAMILY` is found by being here."""
