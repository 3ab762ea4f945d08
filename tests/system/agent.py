"""Runs in the virtual machine: takes shell commands from the second serial port, and answers there."""

import json
import os
import subprocess
import termios
import tty

port = os.open("/dev/ttyS1", os.O_RDWR | os.O_NOCTTY)
tty.setraw(port, termios.TCSAFLUSH)
with os.fdopen(port, "rb", closefd=False) as requests, os.fdopen(port, "w", buffering=1) as replies:
    print(json.dumps("ready"), file=replies)
    for line in requests:
        done = subprocess.run(json.loads(line), stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        print(json.dumps([done.returncode, done.stdout, done.stderr]), file=replies)
