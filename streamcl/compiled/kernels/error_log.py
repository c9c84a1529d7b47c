"""`ErrorLog`, with the Page-Hinkley test as River has it."""

import math

from streamcl.compiled.kernels.compiler import jit
from streamcl.compiled.kernels.native import Pointer, State
from streamcl.compiled.kernels.numerics import clipped, fill
from streamcl.engine.monitor.error_log import (
    BLOCK,
    DETECTOR,
    MIN_BEFORE,
    MIN_ERRORS,
    MIN_EVIDENCE,
    MIN_RATE_OF_NUMBERS,
    NEWEST_ERRORS,
    SUSPECT_FOR,
)

#: What `detectors` holds for each class.
_COUNT, _MEAN, _SUM, _LEAST, _SUSPICION, DETECTOR_VALUES = range(6)
_ALPHA, _DELTA, _THRESHOLD = (DETECTOR[name] for name in ("alpha", "delta", "threshold"))


@jit
def replay(s: State) -> None:
    fill(s.detectors, DETECTOR_VALUES * s.classes, 0.0)
    for i in range(s.logged[0]):
        _detect(s, i)


@jit
def _detect(s: State, entry: int) -> bool:
    own = s.detectors + DETECTOR_VALUES * s.log_labels[entry]
    wrong = s.log_labels[entry] != s.log_guesses[entry]
    if not own[_COUNT]:
        own[_MEAN], own[_SUM], own[_LEAST] = 0, 0, math.inf
    own[_COUNT] += 1
    own[_MEAN] += 1 / own[_COUNT] * (wrong - own[_MEAN])
    own[_SUM] = _ALPHA * own[_SUM] + (wrong - own[_MEAN]) - _DELTA
    own[_LEAST] = min(own[_LEAST], own[_SUM])
    own[_SUSPICION] -= 1
    if own[_COUNT] >= MIN_BEFORE and own[_SUM] - own[_LEAST] > _THRESHOLD:
        own[_COUNT], own[_SUSPICION] = 0, SUSPECT_FOR
    return wrong and own[_SUSPICION] > 0


@jit
def log_guesses(s: State, count: int, guesses: Pointer) -> None:
    """Of the samples in `slots`. A rise is noted as `DriftAdapter.suspect` does."""
    suspects, listed = guesses + count, 0
    labels, logged, arrivals = s.log_labels, s.log_guesses, s.log_arrivals
    for i in range(count):
        place = s.logged[0]
        if place == s.entries:
            dropped = s.entries // 4
            s.logged[0] = place = s.entries - dropped
            for j in range(place):
                labels[j], logged[j], arrivals[j] = (
                    labels[j + dropped],
                    logged[j + dropped],
                    arrivals[j + dropped],
                )
            for j in range(place, s.entries):
                labels[j], logged[j], arrivals[j] = 0, 0, 0
            replay(s)
        labels[place], logged[place] = s.labels[s.slots[i]], guesses[i]
        arrivals[place], s.logged[0] = s.arrived[s.slots[i]], place + 1
        is_new = _detect(s, place)
        for j in range(listed):
            is_new &= suspects[j] != labels[place]
        suspects[listed] = labels[place]
        listed += is_new
    for j in range(listed):
        if s.patience[suspects[j]]:
            s.patience[suspects[j]] -= 1
        elif _rise(s, suspects[j]):
            return


@jit
def _likeliest_guess(s: State, label: int) -> int:
    counts, errors, entry, best = s.system, 0, s.logged[0], 0
    guesses = s.splits
    while entry and errors < NEWEST_ERRORS:
        entry -= 1
        if s.log_labels[entry] == label != s.log_guesses[entry]:
            guesses[errors], counts[errors], errors = s.log_guesses[entry], 0, errors + 1
    for i in range(errors):
        for j in range(errors):
            counts[i] += guesses[i] == guesses[j]
        if counts[i] > counts[best] or (counts[i] == counts[best] and guesses[i] < guesses[best]):
            best = i
    return guesses[best]


@jit
def _rise(s: State, label: int) -> bool:
    """For each split, `splits` gets its entry, and the own, guessed and wrong ones before it."""
    guess, labels, guesses, splits = (
        _likeliest_guess(s, label),
        s.log_labels,
        s.log_guesses,
        s.splits,
    )
    count, own, guessed, wrong, is_present = 0, 0, 0, 0, False
    for entry in range(s.logged[0]):
        is_own, is_guess, split = (
            labels[entry] == label,
            guesses[entry] == guess,
            splits + 4 * count,
        )
        split[0], split[1], split[2], split[3] = entry, own, guessed, wrong
        count, own, guessed = count + (is_own & is_guess), own + is_own, guessed + is_guess
        wrong += is_own & (guesses[entry] != label)
        is_present |= labels[entry] == guess
    best, most, of_own, of_guessed = 0, 0.0, _fit(count, own), _fit(count, guessed)
    for i in range(count):
        before, guessed_before, earlier = splits[4 * i + 1], splits[4 * i + 2], splits[4 * i + 3]
        if before < MIN_BEFORE or (wrong - earlier) * before <= earlier * (own - before):
            continue
        if guess < 0 and count - i < MIN_RATE_OF_NUMBERS * (own - before):
            continue
        evidence = _evidence(i, before, count, own, of_own)
        if is_present and evidence > most:
            evidence = min(evidence, _evidence(i, guessed_before, count, guessed, of_guessed))
        if evidence > most:
            best, most = i, evidence
    if count - best < MIN_ERRORS and most >= MIN_EVIDENCE:
        return False
    start, before, hits, kept = splits[4 * best], splits[4 * best + 1], s.hits, 0
    for entry in range(start):
        hits[entry] = labels[entry] != guesses[entry]
    of_all = _dispersion(hits, start)
    for entry in range(start):
        hits[kept] = guesses[entry] == guess
        kept += labels[entry] == label
    most /= max(of_all, _dispersion(hits, before))
    if most < MIN_EVIDENCE:
        s.patience[label] = int((MIN_EVIDENCE - most) / math.log(2 + own / count) / 2)
        return False
    s.suspected_label[0], s.suspected_guess[0], s.suspected[0] = label, guess, s.log_arrivals[start]
    s.permille[0] = int(1000 * ((count - best) / (own - before)))
    return True


@jit
def _evidence(hits: int, before: int, count: int, tries: int, of_all: float) -> float:
    if (count - hits) * before <= hits * (tries - before):
        return 0.0
    return _fit(hits, before) + _fit(count - hits, tries - before) - of_all


@jit
def _fit(hits: int, tries: int) -> float:
    rate = clipped(hits / max(tries, 1), 1e-9, 1 - 1e-9)
    return hits * math.log(rate) + (tries - hits) * math.log(1 - rate)


@jit
def _dispersion(hits: Pointer, count: int) -> float:
    blocks = count // BLOCK
    if blocks < 4:
        return 1.0
    by_chance, steps, last = 0, 0, 0
    for block in range(blocks):
        found = 0
        for i in range(BLOCK):
            found += hits[count % BLOCK + block * BLOCK + i]
        by_chance += found * (BLOCK - found)
        steps += (found - last) * (found - last) * (block > 0)
        last = found
    return max(1.0, steps / (blocks - 1) / 2 / (by_chance / blocks / (BLOCK - 1) + 0.25))
