"""What `exec` starts on a node: python -m dunscaith.runtime.visitor CONFIG NODE RANK COMMAND...

It hands over to the code that the attempt's own shims run, whichever release that is.
"""

import json
import os
import sys

from dunscaith.node.main import main

if __name__ == "__main__":
    try:
        with open(sys.argv[1]) as file:
            code = json.load(file).get("code")
        if code:
            os.execv(sys.executable, [sys.executable, "-I", "-S", "-Xutf8", code, *sys.argv[1:]])
        sys.exit(main(*sys.argv[1:]))
    except OSError as error:
        sys.exit(f"the pod cannot be entered: {error}")
