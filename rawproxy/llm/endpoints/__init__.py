"""The endpoints that we serve, and the paths that lead to them."""
