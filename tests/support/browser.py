"""A real Chromium, driven by Playwright. Import the fixtures into a test module:

from tests.support.browser import browser, page  # noqa: F401
"""

import pytest

from tests.support import needs


@pytest.fixture(scope="module")
def browser():
    executable = needs.program("chromium")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        needs.missing("needs playwright, which is not installed")
    with sync_playwright() as playwright:
        # The pages under test are all on this machine, and the browser has no business anywhere else.
        options = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"]
        launched = playwright.chromium.launch(executable_path=executable, args=options)
        yield launched
        launched.close()


@pytest.fixture
def page(browser):
    """Gives a new page. The test fails if one of the page's scripts throws."""
    context = browser.new_context(viewport={"width": 1280, "height": 800})
    opened = context.new_page()
    errors = []
    opened.on("pageerror", lambda error: errors.append(error))
    yield opened
    context.close()
    assert not errors
