"""`python launcher.py PIPE SCRIPT ARGUMENT...`: have the standby process run Ray's worker script, or else run it here.

An embedded raylet starts each of its workers so. See `standby.py`.
"""

import json
import os
import sys


def main(pipe: str, *command: str) -> None:
    try:
        os.rename(pipe, f"{pipe}.taken")  # only one launcher succeeds
        writer = os.open(f"{pipe}.taken", os.O_WRONLY | os.O_NONBLOCK)  # fails if the standby has died
    except OSError:
        os.execv(sys.executable, [sys.executable, *command])
    os.set_blocking(writer, True)
    with open(writer, "w") as stream:
        json.dump([command, dict(os.environ)], stream)


if __name__ == "__main__":
    main(*sys.argv[1:])
