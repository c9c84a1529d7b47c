"""Ten lines inside your own loop. Run it twice: the second run goes on from the first."""

from river import datasets

import streamcl

with streamcl.Runner(streamcl.create(), state="runs/own-loop") as runner:
    for number, (features, label) in enumerate(datasets.Phishing()):
        guess = runner.predict_one(features)
        runner.submit(features, id=number)
        runner.submit(y=label, id=number)  # This may come much later, or never.
    runner.flush()
    print("{samples} samples, {accuracy:.1%} right".format(**runner.status()))
