"""Headless Chromium, which can reach nothing but loopback."""

import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.support.clusters import wait_until

FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


class Browser(webdriver.Chrome):
    def one(self, selector):
        return self.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        """Return the text of each element that is shown. It is read at once, since the page may change."""
        script = "return [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility())"
        return self.execute_script(script + ".map(e => e.innerText)", selector)

    def wait_for(self, selector, text=""):
        """Return the text of the first element that is shown and holds `text`, as soon as there is one."""
        try:
            return wait_until(lambda: [each for each in self.texts(selector) if text in each], timeout_s=90)[0]
        except AssertionError:
            raise AssertionError(f"no {selector} holds {text!r} on this page:\n{self.texts('body')[0]}") from None

    def set_view(self, width, height, scheme="light"):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        feature = {"name": "prefers-color-scheme", "value": scheme}
        self.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [feature]})

    def script_errors(self):
        """Return what the page has thrown or been forbidden, since the last call. A failed fetch is neither."""
        return [entry["message"] for entry in self.get_log("browser") if entry["source"] != "network"]


@contextmanager
def running_browser():
    chromium, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (chromium and driver):
        assert not os.environ.get("CI"), "CI must have Chromium"
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    for flag in (*FLAGS, *(["--no-sandbox"] if os.geteuid() == 0 else [])):  # It has no sandbox for root.
        options.add_argument(flag)
    # With the driver's path, Selenium neither downloads one nor sends its usage statistics.
    with Browser(options, webdriver.ChromeService(driver)) as browser:
        browser.set_view(1440, 1000)
        yield browser
