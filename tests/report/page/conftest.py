import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("needs chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        yield launched
        launched.close()


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens a page in a new tab, leaves a screenshot beside it, and fails on any request or console error."""
    path, tabs, requests, errors = tmp_path / "opened.html", [], [], []

    def open_page(page, **options):
        tabs.append(tab := browser.new_page(offline=True, **options))
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("console", lambda message: message.type == "error" and errors.append(message.text))
        tab.on("pageerror", lambda error: errors.append(str(error)))
        path.write_bytes(page.encode())
        tab.goto(path.as_uri())
        tab.wait_for_selector("body[data-drawn]", timeout=10_000)
        tab.screenshot(path=path.with_suffix(".png"))
        return tab

    yield open_page
    for tab in tabs:
        tab.close()
    assert errors == []
    assert {url for url in requests if not url.startswith("data:")} == {path.as_uri()}


@pytest.fixture
def written(cli, tmp_path):
    """The page that a command line writes."""

    def written(*arguments):
        cli(*arguments, "--html", tmp_path / "page.html")
        return (tmp_path / "page.html").read_text()

    return written
