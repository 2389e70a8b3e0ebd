"""Send one message through Apprise, as a process of its own that can be ended if it hangs.

The message comes as JSON on stdin, which keeps the URLs out of the list of processes.
"""

import json
import logging
import sys

import apprise


def main() -> int:
    logging.basicConfig(level=logging.WARNING)
    message = json.load(sys.stdin)
    sender = apprise.Apprise()
    understood = sender.add(message["urls"])
    sent = sender.notify(title=message["title"], body=message["body"])
    return 0 if understood and sent else 1


if __name__ == "__main__":
    sys.exit(main())
