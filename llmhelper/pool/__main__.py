"""The entry point of a pool's supervisor. Its parent sends the launch on standard input."""

import pickle
import sys

from llmhelper.pool.supervisor import PoolSupervisor

# A parent that was interrupted sends nothing, or only a part.
try:
    launch = pickle.load(sys.stdin.buffer)
except (EOFError, pickle.UnpicklingError):
    sys.exit(1)
PoolSupervisor(launch).run()
