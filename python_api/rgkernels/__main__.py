"""`python -m rgkernels` is the `rgkernels` command."""

import sys

from rgkernels.cli import main

if __name__ == "__main__":
    sys.exit(main())
