"""Runs a command on simulated devices: `python -m tests.cudasim python script.py`."""

import os
import sys

from . import environment

os.execvpe(sys.argv[1], sys.argv[1:], environment())
