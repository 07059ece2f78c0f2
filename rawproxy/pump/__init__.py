"""The pump: the loop that takes nearly every token from a vendor's socket to a client's.

The slow path takes a read through the body's decoder, the event parser, the format's decoder, a flusher and an encoder.
Once it has seen what a stream's frames look like, it opens a *lane*: the two sockets, a template of the vendor's
frames, and what to write for each. The pump then reads, matches, merges and writes without calling any of those parts.
It returns any other read untouched, so only the slow path deals with errors, endings and limits.

It exists twice, with one interface (`compiled.pyi`): in C, and as a twin in Python for machines with no compiler.
"""

import os
from typing import TYPE_CHECKING

from rawproxy.pump.rebuild import build, is_out_of_date

TURNED_OFF = os.environ.get("RAWPROXY_NO_EXTENSIONS", "0") not in ("", "0")

if TYPE_CHECKING:
    from rawproxy.pump.compiled import Counter, Lane, Pump, StreamStats
else:
    try:
        if TURNED_OFF or (is_out_of_date() and not build()):
            raise ImportError("the compiled pump must not be used")
        from rawproxy.pump.compiled import Counter, Lane, Pump, StreamStats
    except ImportError:
        from rawproxy.pump.twin import Counter, Lane, Pump, StreamStats

KIND = "compiled" if Pump.__module__.endswith("compiled") else "python"

__all__ = ["KIND", "TURNED_OFF", "Counter", "Lane", "Pump", "StreamStats"]
