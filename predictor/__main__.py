"""`python -m predictor`."""

import sys

from predictor.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
