"""The `kvferry` command."""

import signal
import sys

from kvferry import _native


def main() -> int:
    # Python's own handler would not run until the command had returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # -P keeps a `kvferry` in the working directory from standing in for this one.
    return _native.run([sys.executable, "-P", "-m", "kvferry"], sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
