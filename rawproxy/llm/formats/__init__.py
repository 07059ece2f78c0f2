"""One folder for each wire format. Each has the same files, where it has those parts.

- `read_request.py` reads a client's request.
- `write_request.py` writes a vendor's request.
- `decode.py` turns a vendor's answer into events.
- `encode.py` turns events into a client's answer.
- `description.py` ties those together: as an `Api` if clients speak the format, and as a `Dialect` if vendors do.
"""
