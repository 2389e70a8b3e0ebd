"""What a supervisor of the first release starts, by this path: python -I -S shim.py CONFIG."""

import os
import sys

if __name__ == "__main__":
    sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))))
    from dunscaith.node.main import main

    sys.exit(main(sys.argv[1]))
