"""The page for the person on call, in a real browser."""

import re
import subprocess
import sys

import httpx
import pytest
from helpers import browser, needs, started, until

MARKUP = '<img src=x onerror="document.title=1">'
BIG_KEY = 2**60 + 1


@needs("chromedriver")
@pytest.mark.slow
def test_a_spoiled_learner_is_seen_corrected_and_restored(tmp_path):
    command = (
        sys.executable,
        "-m",
        "streamcl",
        "serve",
        "--port=0",
        "--token=sesame",
        "--state",
        tmp_path,
    )
    with started(*command, stderr=subprocess.PIPE) as server, browser() as page:
        url = next(filter(None, (re.search(r"http://[\d.:]+", line) for line in server.stderr)))[0]
        client = httpx.Client(base_url=url, headers={"Authorization": "Bearer sesame"})

        def find(selector):
            return page.find_element("css selector", selector)

        def shows(text):
            return until(lambda: text in find("body").text, 60)

        def click(selector):
            until(
                lambda: page.execute_script(
                    "const b = document.querySelector(arguments[0]); b?.click(); return b", selector
                )
            )

        page.get(url)
        for token, outcome in (("wrong", "token is wrong"), ("sesame", "Nothing has been learned")):
            until(find("#token").is_displayed)
            find("#token").clear()
            find("#token").send_keys(token + "\n")
            shows(outcome)

        good = [
            {"x": [n % 2, n / 99], "y": [MARKUP, "plain"][n % 2], "id": f"{MARKUP}{n}"}
            for n in range(150)
        ]
        client.post("/learn", json=[*good, {"x": [5, 5], "y": "plain", "key": BIG_KEY}])
        click("#snapshot")
        shows("Took the snapshot")
        client.post("/learn", json=[{"x": [0, n / 99], "y": "spoiled"} for n in range(60)])
        shows("spoiled")
        assert MARKUP in find("#classes").text

        find("#sample").send_keys("[5, 5]")
        click("#try button")
        shows(f"{MARKUP}1")
        click("#neighbours button")
        find("#label").send_keys("odd\n")
        shows(f"“{BIG_KEY}” the label “odd”")
        click("#yes")
        shows("Relabelled 1 sample.")

        for choice, outcome in (("#no", "211"), ("#yes", "To undo that")):
            click("#snapshots button")
            shows("All that was learned since is undone")
            click(choice)
            shows(outcome)
            assert client.get("/status").json()["samples"] == (211 if choice == "#no" else 151)
        assert (page.title, len(page.find_elements("tag name", "img"))) == ("streamcl", 0)
        loaded = page.execute_script(
            "return performance.getEntriesByType('resource').map(r => r.name)"
        )
        assert all(name.startswith(url) for name in loaded)
        assert page.find_elements("css selector", "#score polyline, #loss polyline")[1:]
        server.kill()
        shows("The server is down")
