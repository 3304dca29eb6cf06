"""Running on several workers, through Ray. Importing these modules does not import Ray."""
