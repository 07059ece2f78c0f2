"""`rawproxy probe`: streams one request through each hop, and says what makes it stutter.

A hop is one point on the way from a vendor to a user, such as the vendor itself, rawproxy, or an nginx in front of it.

1. `hops` builds a request for each hop, and `recorder` sends it. Only the recorder touches a socket.
2. `transcript` turns the response into a `timeline` of when text came, using `formats` to read its events.
3. `rhythm` measures a timeline, `findings` says what is wrong with it, and `verdict` compares the hops.
4. `report` shows the result.
"""
