"""`python -m symfuse`."""

import sys

from symfuse.cli import main

if __name__ == "__main__":
    sys.exit(main())
