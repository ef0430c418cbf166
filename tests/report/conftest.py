import os
import shutil
import sys

import pytest


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None and sys.platform == "win32":
        pytest.skip("Wine has no browser")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Open a file. The test fails if the page logs anything, asks for anything, or has an element planted in it."""
    page, complaints, opened = browser.new_page(viewport={"width": 1240, "height": 1400}), [], set()
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error.stack))
    page.on("request", lambda request: request.url.startswith((*opened, "data:")) or complaints.append(request.url))

    def open_file(path):
        opened.add(path.as_uri())
        page.goto(path.as_uri())
        return page

    yield open_file
    assert not page.locator("img:not(.exhibit img)").count()
    page.close()
    assert not complaints
