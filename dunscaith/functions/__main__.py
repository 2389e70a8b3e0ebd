"""What a function's job runs: python -m dunscaith.functions [--call=NAME] [ARGUMENT...].

NAME only tells one call's command from another's. The function has the arguments in `sys.argv`.
"""

import sys

from dunscaith.functions.worker import LABEL, run

if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith(LABEL):
        del sys.argv[1]
    run()
