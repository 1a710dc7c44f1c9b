"""`python -m ext_tensor`, which is the same program as `ext-tensor`."""

import sys

from ._cli import main

if __name__ == "__main__":
    sys.exit(main())
