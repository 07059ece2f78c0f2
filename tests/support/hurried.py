"""The rawproxy command with shorter waits, for tests of what happens and not of when.

The demo's vendors write ten times as fast, and a changed file is seen sooner.
"""

import sys

from rawproxy.cli import main
from rawproxy.process.reload import watcher
from rawproxy.tools.demo import habits

watcher.IDLE_POLL_S = watcher.POLL_S = watcher.POLL_S / 2
habits.TOKEN_S /= 10
habits.SendsLumps.CHARS_PER_S *= 10

sys.exit(main())
