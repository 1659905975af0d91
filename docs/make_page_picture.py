"""Remakes page.png: the page of the diverged sample, cut in two and laid side by side. Needs chromium on PATH.

python docs/make_page_picture.py
"""

from __future__ import annotations

import io
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

ROOT = Path(__file__).resolve().parent.parent
WIDTH = 860  # of each half
MARGIN = 8


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        page = Path(folder) / "page.html"
        diagnose = [sys.executable, "-m", "gradtool", "diagnose", "sample_checkpoints/diverged_run"]
        subprocess.run([*diagnose, "--html", page], cwd=ROOT, check=False)  # a dead run exits 1
        chromium = shutil.which("chromium") or shutil.which("chromium-browser")
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-lcd-text"])
        tab = browser.new_page(viewport={"width": WIDTH, "height": 800})
        tab.goto(page.as_uri())
        tab.wait_for_selector("body[data-drawn]")
        whole = Image.open(io.BytesIO(tab.screenshot(full_page=True))).convert("RGB")
        cut = round(tab.evaluate("document.getElementById('layers').getBoundingClientRect().top")) - MARGIN
    picture = Image.new("RGB", (2 * WIDTH, cut))
    picture.paste(whole, (0, 0))
    picture.paste(whole.crop((0, cut, WIDTH, 2 * cut)), (WIDTH, 0))
    picture.quantize(256, Image.Quantize.MEDIANCUT).save(ROOT / "docs" / "page.png", optimize=True)


if __name__ == "__main__":
    main()
