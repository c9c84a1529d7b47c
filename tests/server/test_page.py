"""The page for the person on call, in a real browser."""

import re
import subprocess
import threading
from contextlib import closing, contextmanager

import httpx
import numpy as np
import pytest
import uvicorn
from helpers import browser, encoded, events, free_port, needs, samples, until

from streamcl.server.app import make_app
from streamcl.server.opening import opened, tenants_of
from streamcl.server.replica import Replica
from streamcl.server.served import Owned

pytestmark = [needs("chromedriver"), pytest.mark.slow]
MARKUP = '<img src=x onerror="document.title=1">'
BIG_KEY = 2**60 + 1


class Page:
    def __init__(self, driver):
        self.driver = driver

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def text(self, selector="body"):
        script = "return document.querySelector(arguments[0]).innerText"
        return re.sub(r"\n*\t\n*", "\t", self.driver.execute_script(script, selector))

    def shows(self, text, selector="body"):
        return until(lambda: text in self.text(selector), 30)

    def click(self, selector):
        script = (
            "const b = document.querySelector(arguments[0]); return b && !b.disabled && !b.click()"
        )
        until(lambda: self.driver.execute_script(script, selector), 60)

    def type(self, selector, text):
        until(lambda: self.find(selector).is_displayed() and self.find("#relabel").is_enabled())
        self.find(selector).clear()
        self.find(selector).send_keys(text)

    def confirm(self, question, outcome):
        self.shows(question, "#question")
        self.click("#yes")
        self.shows(outcome)

    @contextmanager
    def of(self, app):
        server = uvicorn.Server(uvicorn.Config(app, port=(port := free_port()), log_level="error"))
        (thread := threading.Thread(target=server.run)).start()
        try:
            until(lambda: server.started)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client:
                self.driver.get(str(client.base_url))
                yield client
        finally:
            server.should_exit = True
            thread.join()

    @contextmanager
    def serving(self, state, token=None, **options):
        with (
            opened(state, options, "cpu", 1000, {}) as (self.runner, intake),
            closing(tenants_of(intake, "cpu", {}, 4, 9)) as tenants,
            self.of(make_app(intake, token, Owned(tenants))) as client,
        ):
            self.writer = intake.writer
            yield client


@pytest.fixture(scope="module")
def page():
    with browser() as driver:
        yield Page(driver)


def rows(count, labels=(0, 1), start=0):
    rng = np.random.default_rng(start)
    kinds = [(n, n % len(labels)) for n in range(start, start + count)]
    return [
        {"x": {"size": 5 * kind + rng.normal() / 2, "shop": "a"}, "y": labels[kind], "id": f"k{n}"}
        for n, kind in kinds
    ]


def test_a_spoiled_learner_is_seen_corrected_and_restored(page, tmp_path):
    with page.serving(tmp_path, "sesame") as client:
        client.headers["Authorization"] = "Bearer sesame"
        for token in ("wrong", "“sesame”"):
            page.type("#token", token + "\n")
            page.shows("That token is wrong")
            page.driver.refresh()
        page.type("#token", "sesame\n")
        page.shows("Nothing has been learned")
        good = [
            {"x": [n % 2, n / 99], "y": [MARKUP, "plain"][n % 2], "id": f"{MARKUP}{n}"}
            for n in range(150)
        ]
        client.post("/learn", json=[*good, {"x": [5, 5], "y": "plain", "key": BIG_KEY}])
        page.click("#snapshot")
        page.shows("Took the snapshot")
        client.post("/learn", json=[{"x": [0, n / 99], "y": "spoiled"} for n in range(60)])
        page.shows("spoiled")
        assert MARKUP in page.text("#classes")

        page.type("#sample", "[5, 5]")
        page.click("#try button")
        page.shows(f"{MARKUP}1")
        page.click("#neighbours button")
        page.type("#label", "odd\n")
        page.confirm(f"“{BIG_KEY}” the label “odd”", "Relabelled 1 sample.")
        assert "odd" in page.text("#neighbours")

        for choice, outcome in (("#no", "211"), ("#yes", "To undo that")):
            page.click("#snapshots button")
            page.shows("All that was learned since is undone")
            page.click(choice)
            page.shows(outcome)
            assert client.get("/status").json()["samples"] == (211 if choice == "#no" else 151)
        assert (page.driver.title, len(page.driver.find_elements("tag name", "img"))) == (
            "streamcl",
            0,
        )
        script = "return performance.getEntriesByType('resource').map(r => r.name)"
        assert all(
            name.startswith(str(client.base_url)) for name in page.driver.execute_script(script)
        )
        assert page.driver.find_elements("css selector", "#score polyline, #loss polyline")[1:]
    page.shows("The server is down", "#alarm")
    assert not page.find("#notice").is_displayed()


@needs("curl")
@pytest.mark.parametrize("target", ["class", "number"])
def test_an_empty_server_gives_a_command_that_works(page, target, tmp_path):
    with page.serving(tmp_path, target=target):
        page.shows("curl", "#command")
        assert page.find("#empty a").get_attribute("href").endswith("/docs")
        assert '"accepted": 1' in subprocess.check_output(
            page.text("#command"), shell=True, text=True
        )
        until(lambda: not page.find("#empty").is_displayed())


def test_mislabelled_classes_stand_out_and_one_restore_undoes_them(page, tmp_path):
    with page.serving(tmp_path) as client:
        client.post("/learn", json=rows(1, "abcd"))
        client.post("/snapshots")
        for start in range(1, 401, 20):
            client.post("/learn", json=rows(20, "abcd", start)), page.runner.flush()
        client.post("/snapshots")
        page.shows("401", "#snapshots")
        assert not page.find("#trouble").is_displayed()
        assert "with room for" in page.text("#figures")
        newest, oldest = (page.text(f"#snapshots tr:nth-child({n})") for n in (2, 3))
        assert ("%" in newest, "%" in oldest) == (True, False)
        assert re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\t", newest)
        client.post("/learn", json=rows(120, "acbd", 404)), page.runner.flush()
        client.post("/snapshots")
        page.shows("with 401 samples", "#trouble")
        marked = page.driver.find_elements("css selector", "#classes .marked td:first-child")
        assert sorted(cell.text for cell in marked) == ["b", "c"]

        with page.writer.steady:
            client.post("/learn", json=rows(4, "abcd", 600))
            page.click("#trouble button")
            page.confirm("Go back to", "It waits for the records that are queued")
            buttons = page.driver.find_elements(
                "css selector", "#trouble button, #snapshots button"
            )
            assert not any(button.is_enabled() for button in buttons)
        page.shows("Restored the snapshot")
        until(lambda: not page.find("#trouble").is_displayed())
        assert [one["samples"] for one in client.get("/snapshots").json()] == [1, 401, 521, 525]


def test_a_table_is_tried_explained_relabelled_and_forgotten_on_a_phone(page, tmp_path):
    page.driver.set_window_size(380, 800)
    with page.serving(tmp_path) as client:
        client.post("/learn", json=rows(200))
        until(lambda: '"size":2.' in page.find("#sample").get_attribute("value"))
        page.type("#sample", '{"size": 5, "shop": "a"}')
        page.click("#try button")
        page.shows("size\t+", "#explanation")
        assert '"size": ' in page.text("#neighbours")
        page.click("#neighbours button")
        page.type("#label", "2\n")
        page.confirm("That brings a new class", "Relabelled 1 sample")
        assert client.post("/learn", json={"x": {"size": 9}, "y": 2}).status_code == 200
        page.click("#forget")
        page.confirm("Forget every sample with the key", "Forgot 1 sample")
        page.click("#classes button")
        page.confirm("Forget the class", "Forgot the class")
        assert len(client.get("/classes").json()) == 2
        client.post("/learn", json={"x": {"size": 1}, "y": "lost_or_stolen_card"})
        page.shows("lost_or_stolen_card")
        labels = page.driver.find_elements("css selector", "#classes .prose")
        assert max(label.size["height"] for label in labels) < 30
        assert page.driver.execute_script(
            "return document.documentElement.scrollWidth <= innerWidth"
        )
    page.driver.set_window_size(1200, 900)


def test_a_tag_with_a_comma_stays_one(page, tmp_path):
    with page.serving(tmp_path, target="labels") as client:
        client.post("/learn", json=rows(4, (["red, dark"], ["blue"])))
        page.shows("red, dark")
        page.type("#key", "k1")
        page.type("#label", 'blue, red, dark, "new, too"\n')
        page.confirm("“blue” and “red, dark” and “new, too”", "Relabelled 1 sample")
        assert {row["label"] for row in client.get("/classes").json()} == {
            "blue",
            "red, dark",
            "new, too",
        }


@pytest.mark.parametrize(("unit", "shown"), [(1e-4, r"0\.0000\d+"), (1e6, r"\d{2,3},\d{3}")])
def test_numbers_of_any_size_are_shown_whole_and_corrected(page, unit, shown, tmp_path):
    with page.serving(tmp_path, target="number") as client:
        client.post(
            "/learn",
            json=[
                {"x": x, "y": unit * 1e4 * x["tiny"], "id": n}
                for n, (x, _) in enumerate(events(300))
            ],
        )
        page.shows("300 samples", "#score")
        assert re.search(shown, page.text("#figures"))
        script = "return [...document.querySelectorAll('#score text')].map(t => t.getBBox().x)"
        assert min(page.driver.execute_script(script)) >= 0
        page.type("#key", "7")
        page.type("#label", "2.5\n")
        page.confirm("“2.5”", "Relabelled 1 sample")
        assert client.post("/neighbours", json={"x": events(300)[7][0]}).json()[0]["label"] == 2.5


@pytest.mark.usefixtures("tiny_defaults")
def test_named_learners_of_texts_and_images_with_a_candidate(page, tmp_path):
    (picture := tmp_path / "a.png").write_bytes(encoded(samples(1)[0][0]))
    with page.serving(tmp_path / "state") as client:
        client.post(
            "/learners/pictures/learn?y=cat",
            content=picture.read_bytes(),
            headers={"content-type": "image/png"},
        )
        texts = [{"x": f"{word} {MARKUP}", "y": word} for word in ("red", "green") * 4]
        client.post("/learners/a%2Fb/learn", json=texts)
        client.post("/learners/a%2Fb/candidate", json={"settings": {"rank": 0}})
        client.post("/learners/a%2Fb/learn", json=texts)
        page.shows("a/b\t16", "#learners")
        page.click("#learners a")
        page.shows("on 8 samples that neither had seen", "#candidate")
        page.type("#sample", "red cat")
        page.click("#try button")
        page.shows("red\t+", "#explanation")
        assert f"red {MARKUP}" in page.text("#neighbours")
        page.click("#candidate button")
        page.confirm("Let the candidate answer", "The candidate has taken over")

        page.click("#learners tr:last-child a")
        page.shows("cat", "#classes")
        page.find("#image").send_keys(str(picture))
        page.shows("The answer is cat")
        page.click("#try button")
        until(lambda: page.find("#relabel").is_enabled())
        assert "The answer is cat" in page.text("#answer")
        assert page.find("#neighbours img").get_property("naturalWidth") > 0


def test_a_replica_says_that_its_owner_is_gone(page, tmp_path):
    with opened(tmp_path, {}, "cpu", 9, {}):
        (replica := Replica(tmp_path, "cpu", "r")).thread.start()
    with page.of(make_app(replica, None)):
        page.shows("owns this folder is not running", "#alarm")
    replica.stopped.set()
