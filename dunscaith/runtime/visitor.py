"""What `exec` starts on a node: python -m dunscaith.runtime.visitor CONFIG NODE RANK COMMAND...

It becomes the zip file that the attempt's own shims run, whichever release that is.
"""

import json
import os
import sys

if __name__ == "__main__":
    try:
        with open(sys.argv[1]) as file:
            code = json.load(file).get("code")
        if not code:
            sys.exit("the pod cannot be entered: release 0.1 started this attempt")
        os.execv(sys.executable, [sys.executable, "-I", "-S", "-Xutf8", code, *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"the pod cannot be entered: {error}")
