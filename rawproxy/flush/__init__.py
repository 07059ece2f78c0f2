"""The flush modes, which decide when a stream's text is sent. They use no socket or loop, and are told the time."""
