"""The device that this folder tests: the stand-in, or a GPU with SECOND_DEVICE=cuda."""

import os
import warnings

import torch

NAME = os.environ.get("SECOND_DEVICE", "standin")
if NAME != "cuda":
    import stand_in

DEVICE = torch.device(NAME, 0)


def waits_during(work):
    """For each time that the host waits for the device, what made it wait."""
    if NAME != "cuda":
        stand_in.waits.clear()
        work()
        return list(stand_in.waits)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    places = [f"{w.filename}:{w.lineno}" for w in caught if "a synchronizing" in str(w.message)]
    return ["download" if "devices.py" in place else place for place in places]
