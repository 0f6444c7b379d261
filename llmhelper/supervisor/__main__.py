"""The detached supervisor's entry point. Its parent sends the launch on standard input."""

import pickle
import sys

from llmhelper.supervisor.daemon import Supervisor

# A parent that was interrupted sends nothing, or only a part.
try:
    launch = pickle.load(sys.stdin.buffer)
except (EOFError, pickle.UnpicklingError):
    sys.exit(1)
sys.exit(1 if Supervisor(launch).run().state == "failed" else 0)
