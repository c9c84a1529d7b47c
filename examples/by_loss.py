"""A method of your own: replay the samples with a high loss, and evict the easiest."""

import streamcl
from streamcl.parts import Admission, Retriever


class ByLoss(Retriever):
    reads, flops_per_slot = ("losses",), 3

    def log_weights(self, pool, store):
        return (0.1 + pool.losses.clamp(max=5)).log()  # One not yet replayed has an infinite loss.


class EasiestOut(Admission):
    reads = ("losses",)

    def victim(self, store, label, rng):
        (slots,) = (store.labels == store.class_sizes.argmax()).nonzero()
        return slots[store.losses[slots].argmin()]


streamcl.register("by-loss", retriever=lambda _: ByLoss(), admission=lambda _: EasiestOut())
