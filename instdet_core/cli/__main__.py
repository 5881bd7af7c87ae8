"""`python -m instdet_core.cli`, for installations that have no `instdet` script."""

import sys

from instdet_core.cli import main

if __name__ == "__main__":
    sys.exit(main())
