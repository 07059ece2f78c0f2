"""The pages that a gateway can be given to serve."""


def test_a_page_is_served_to_get_and_head_only(start):
    proxy = start()
    proxy.serve_pages({"/": ("text/html", b"<p>Hi")})
    get, head, post = (proxy.request(method, "/?x=1") for method in ("GET", "HEAD", "POST"))
    assert (get.read(), head.status, head.getheader("Content-Length"), post.status) == (b"<p>Hi", 200, "5", 404)
    assert get.getheader("Content-Security-Policy").startswith("default-src 'self';")
    assert get.getheader("X-Content-Type-Options") == "nosniff"
