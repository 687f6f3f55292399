"""The page of `peer.status --web`, in the system's Chromium."""

import os
import re
import shutil
import time
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.processes.lab import PATIENCE, until


def serve_page(lab, address, *flags, **options):
    server = lab.command("peer.status", "--initial-peers", address, "--web", 0, *flags, **options)

    def url():
        assert server.status is None, server.output
        return re.search(r"http://\S+", server.output)

    server.url = until(url, "the page's address")[0]
    return server


@contextmanager
def chromium():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "this needs Chromium. Install it (apt-get install chromium), or set CHROMIUM to its path"
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=flags) as browser,
    ):
        yield browser


class Tab:
    """Notes all that goes wrong in it, and all that it loads."""

    def __init__(self, browser, url, width=1280, height=900, **options):
        self.page = page = browser.new_page(viewport={"width": width, "height": height}, **options)
        self.errors, self.requests = [], []
        page.set_default_timeout(1000 * PATIENCE)
        page.on("console", lambda said: said.type == "error" and self.errors.append(said.text))
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("request", lambda request: self.requests.append(request.url))
        self.opened_at = time.monotonic()
        page.goto(url, wait_until="commit")

    def wait(self, selector, **options):
        self.page.locator(selector, **options).first.wait_for()

    def texts(self, selector):
        return self.page.locator(selector).all_text_contents()

    def tooltip(self, chart, from_right, from_top):
        self.page.mouse.move(0, 0)
        chart = self.page.locator(chart)
        chart.hover(position={"x": chart.bounding_box()["width"] - from_right, "y": from_top})
        self.page.wait_for_timeout(200)
        return [text.strip() for text in self.texts(".bk-tooltip-row-value")]

    def drag(self, chart, start, stop):
        """From one fraction of its width to another."""
        chart = self.page.locator(chart)
        chart.scroll_into_view_if_needed()
        box, mouse = chart.bounding_box(), self.page.mouse
        mouse.move(box["x"] + start * box["width"], box["y"] + box["height"] / 3)
        mouse.down()
        mouse.move(box["x"] + stop * box["width"], box["y"] + box["height"] / 2, steps=5)
        mouse.up()

    def drop_a_repaint(self):
        """As Bokeh does when one of its timers fires late."""
        self.page.evaluate("for (const view of Bokeh.index.roots) view._await_ready(new Promise(() => {}))")

    def vertical_range(self, name):
        """Of the chart that has this line."""
        find = """(name) => {
            const [{ y_range }] = Bokeh.documents.findLast((each) => each.get_model_by_name(name)).roots();
            return [y_range.start, y_range.end];
        }"""
        return self.page.evaluate(find, name)

    def facts(self):
        return dict(zip(self.texts("#facts dt"), self.texts("#facts .value"), strict=True))

    def plotted(self, name):
        """The x and y of a line, as the plotting library holds them."""
        find = "(name) => Bokeh.documents.map((each) => each.get_model_by_name(name)).findLast(Boolean).data"
        data = self.page.evaluate(find, name)
        return data["x"], data["y"]
