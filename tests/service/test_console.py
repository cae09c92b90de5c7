"""The console and the API reference, in headless Chromium. SCREENSHOTS=folder keeps pictures."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.servers import serving, wait_for

webdriver = pytest.importorskip("selenium.webdriver")
pytestmark = pytest.mark.skipif(
    not (shutil.which("chromium") and shutil.which("chromedriver")),
    reason="needs chromium and chromedriver",
)
KEY = "a-key"
MARKUP = "<img src=x onerror=alert(1)>"
QUIET = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"  # noqa: E501
CHURN = Path(__file__).parents[2] / "examples/churn.csv"


class Page:
    def __init__(self, driver, server):
        self.driver, self.server = driver, server

    def open(self, path, key=KEY):
        self.driver.get(self.server.url + "/docs")
        self.driver.execute_script("sessionStorage.setItem('key', arguments[0])", key)
        self.driver.get("about:blank")
        self.driver.get(self.server.url + path)

    def read(self, selector, what="innerText"):
        script = "return [...document.querySelectorAll(arguments[0])].map((x) => x[arguments[1]])"
        return self.driver.execute_script(script, selector, what)

    def shows(self, selector, text):
        wait_for(lambda: any(text in one for one in self.read(selector)))

    def find(self, selector):
        return wait_for(lambda: self.driver.find_elements("css selector", selector))[0]

    def type(self, selector, text):
        self.find(selector).clear()
        self.find(selector).send_keys(text)

    def picture(self, name):
        if folder := os.environ.get("SCREENSHOTS"):
            self.driver.save_screenshot(f"{folder}/{name}.png")


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    for flag in [*QUIET.split(), "window-size=1280,940", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    # With the driver's path given, Selenium neither downloads nor reports anything.
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with serving("--api-key", KEY) as server, webdriver.Chrome(options, service) as driver:
        server.client.headers["Authorization"] = f"Bearer {KEY}"
        server.send("PUT", "datasets/churn", content=CHURN.read_bytes())
        yield Page(driver, server)


@pytest.fixture
def page(browser):
    """A script's error, or anything fetched from elsewhere, would be in the browser's log."""
    yield browser
    messages = [one["message"] for one in browser.driver.get_log("browser")]
    assert [one for one in messages if "/v1/" not in one or "status of 4" not in one] == []
    assert browser.read("main img") == []


def test_the_playground_asks_for_the_key_and_runs_its_examples(page):
    page.open("/", key="")
    page.shows("#results", "needs a valid API key")
    page.type("#key", KEY + "\n")
    page.shows("#results", "Gradients")
    page.find("#run").click()
    page.picture("playground")
    for position, output in [(2, "out"), (3, "h"), (4, "z")]:
        page.find(f"#example option:nth-child({position})").click()
        wait_for(lambda output=output: page.read("figcaption code")[:1] == [output])
    assert page.read("canvas", "width") == [64]
    page.picture("waves")


def test_the_playground_and_its_curl_line_agree(page):
    page.open("/")
    page.type("#program", "sqrt(cast(x, 'float32'))")
    page.type("#inputs", '{"x": [4, 0.25, -1]}')
    page.find("#run").click()
    wait_for(lambda: page.read(".cells span") == ["2", "0.5", "NaN", "0.25", "1", "NaN"])
    (curl,) = page.read("#curl")
    assert KEY not in curl
    reply = subprocess.check_output(curl, shell=True, env=os.environ | {"GRADWIRE_API_KEY": KEY})
    assert json.loads(reply)["gradients"]["x"]["data"] == [0.25, 1, "NaN"]

    page.type("#inputs", json.dumps({MARKUP: [1, [2]]}))
    page.find("#run").click()
    page.shows("#results .problem", MARKUP)
    page.shows("#wrt", MARKUP)


def test_a_model_is_rolled_back(page):
    server = page.server
    server.put("models/churn/table", dataset="churn", target="Churn")
    server.post("models/churn/train", dataset="churn", epochs=20, batch_size=32, validation=0.2)
    server.post("models/churn/train", dataset="churn", metrics={MARKUP: "mean(logits)"})
    server.put("models/été", program=f"y = x  # {MARKUP}", inputs={"x": {"shape": [1]}})
    page.open("/#models")
    page.shows("#model table", MARKUP)
    assert page.read("#model button") == ["Roll back", "Roll back"]
    page.find("#model button").click()
    wait_for(lambda: page.read("#model button") == ["Promote", "Roll back"])
    assert server.get("models/churn")["aliases"] == {"default": 2}
    page.picture("models")
    page.find(".choice:last-child").click()
    page.shows("#model pre", MARKUP)


def test_a_running_jobs_curve_grows_until_it_is_cancelled(page):
    server, run = page.server, {"dataset": "churn", "validation": 0.2, "background": True}
    server.put("models/slow/table", dataset="churn", target="Churn", hidden=[256, 256])
    server.put("models/quick/table", dataset="churn", target="Tenure")
    server.finished(server.post("models/quick/train", **run, epochs=40, batch_size=32)["job"])
    server.finished(server.post("models/quick/train", **run, loss="mean(log(-value))")["job"])
    job = server.post("models/slow/train", **run, epochs=100_000, batch_size=2)["job"]
    page.open("/#jobs")
    page.shows("#jobs .problem", "diverged")
    curve = "#jobs section:first-child svg"
    first = wait_for(lambda: page.read(curve, "innerHTML"))
    wait_for(lambda: page.read(curve, "innerHTML") != first)
    page.picture("jobs")
    page.find("#jobs button").click()
    page.shows("#jobs .badge", "cancelled")
    assert server.get(f"jobs/{job}")["state"] == "cancelled"


def test_the_reference_lists_every_operation_and_sends_one(page):
    page.open("/docs#compute")
    page.find("#compute button").click()
    page.shows("#compute pre", '"gradients":{"x"')
    paths = page.server.client.get("/openapi.json").json()["paths"]
    names = {one["operationId"] for methods in paths.values() for one in methods.values()}
    assert names <= set(page.read("details", "id"))
    page.picture("reference")
