"""One folder for each wire format. Each has the same four files, where it has those parts.

`read_request.py` reads a client's request, and `write_request.py` writes a vendor's. `decode.py` turns a vendor's
answer into events, and `encode.py` turns events into a client's answer.
"""
