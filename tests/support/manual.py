"""The manual's pages, so that tests can run their examples as they stand."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
URL = "http://127.0.0.1:8080"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def section(page, title):
    """Returns a page's text from this heading to the next."""
    return (ROOT / "docs" / page).read_text("utf-8").partition(f"# {title}\n")[2].partition("\n#")[0]


def block(page, title, language):
    found = re.search(f"```{language}\n(.*?)```", section(page, title), re.DOTALL)
    return found[1] if found else ""


def files(page, title):
    """Returns the files that a section shows, by their paths in the home folder."""
    return dict(re.findall(r"`~/(\S+)`:\n\n```\w+\n(.*?)```", section(page, title), re.DOTALL))


def recipe(title, language="yaml"):
    return block("recipes.md", title, language)
