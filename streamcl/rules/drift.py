"""Looking for a class's errors to rise: the Page-Hinkley test, and then a likelihood ratio."""

import math
from typing import NamedTuple

from streamcl.rules.arrays import F64, I32, I64, U8, U32, clipped, fill

#: Page-Hinkley's: the rise that it ignores, the sum that raises an alarm, and that sum's decay.
DELTA, THRESHOLD, ALPHA = 0.03, 2.5, 0.9999
#: After an alarm, each of a class's next this many predictions may bring the evidence.
SUSPECT_FOR = 300
#: The log likelihood ratio that a rise needs, and the class's predictions before it.
MIN_EVIDENCE, MIN_BEFORE = 10, 20
#: No fewer errors are a rise, however sure the class was. For numbers, they are this share or more.
MIN_ERRORS, MIN_RATE_OF_NUMBERS = 6, 0.25
#: Where errors come in runs, each says less. Their spread is measured in blocks of this many.
BLOCK = 16
#: A backbone in training must take a class for another more often than for itself, by this many
#: standard deviations.
MIN_LEAD = 2
#: The class that most of this many newest errors went to is the one that is looked at.
NEWEST_ERRORS = 16
#: A number is wrong beyond this many times the usual error, which reaches back over this many.
WRONG_BEYOND, ERROR_REACH = 2.5, 200
#: What `detectors` holds for each class.
_COUNT, _MEAN, _SUM, _LEAST, _SUSPICION, DETECTOR_VALUES = range(6)
#: For a prediction: the detector's 12 operations, and its three replays as the log moves up.
DETECT_FLOPS = 48
NO_RISE = (-1, 0, 0, 0.0)


class LogState(NamedTuple):
    labels: I32
    guesses: I32
    arrivals: U32
    logged: I64
    entries: int
    patience: I32
    unsteady: int
    detectors: F64
    classes: int
    #: Spare: four numbers for each entry and one more, one for each, and one for each new one.
    splits: I64
    hits: U8
    suspects: I64


def judge_errors(errors: F64, rows: int, usual: F64, judged: I64, guesses: I32) -> None:
    """For numbers, whose one label is 0: a wrong one's guess is -1."""
    whole = 0.0
    for i in range(rows):
        guesses[i], whole = -1 if errors[i] > WRONG_BEYOND * usual[0] else 0, whole + errors[i]
    judged[0] += rows
    usual[0] += rows / min(judged[0], ERROR_REACH) * (whole / rows - usual[0])


def replay(log: LogState) -> None:
    """The detectors follow from the entries alone."""
    fill(log.detectors, DETECTOR_VALUES * log.classes, 0.0)
    for i in range(log.logged[0]):
        _detect(log.detectors, log.labels[i], log.guesses[i])


def log_guesses(
    log: LogState, labels: I32, guesses: I32, arrivals: U32, rows: int
) -> tuple[int, int, int, float]:
    """Returns `NO_RISE`, or a label, what it is taken for, since which arrival, and how often."""
    suspects, listed = log.suspects, 0
    for i in range(rows):
        if log.logged[0] == log.entries:
            _drop_oldest(log, log.entries // 4)
        place, label = log.logged[0], labels[i]
        log.labels[place], log.guesses[place], log.arrivals[place] = label, guesses[i], arrivals[i]
        log.logged[0] = place + 1
        is_new = _detect(log.detectors, label, guesses[i])
        for j in range(listed):
            is_new &= suspects[j] != label
        suspects[listed] = label
        listed += is_new
    for j in range(listed):
        if log.patience[suspects[j]]:
            log.patience[suspects[j]] -= 1
            continue
        rise = _rise(log, suspects[j])
        if rise[0] >= 0:
            return rise
    return NO_RISE


def _drop_oldest(log: LogState, dropped: int) -> None:
    labels, guesses, arrivals, kept = log.labels, log.guesses, log.arrivals, log.entries - dropped
    for j in range(kept):
        labels[j], guesses[j] = labels[j + dropped], guesses[j + dropped]
        arrivals[j] = arrivals[j + dropped]
    for j in range(kept, log.entries):
        labels[j], guesses[j], arrivals[j] = 0, 0, 0
    log.logged[0] = kept
    replay(log)


def _detect(detectors: F64, label: int, guess: int) -> bool:
    """Whether it is an error of a class under suspicion."""
    own, wrong = detectors[DETECTOR_VALUES * label :], label != guess
    if not own[_COUNT]:
        own[_MEAN], own[_SUM], own[_LEAST] = 0, 0, math.inf
    own[_COUNT] += 1
    own[_MEAN] += 1 / own[_COUNT] * (wrong - own[_MEAN])
    own[_SUM] = ALPHA * own[_SUM] + (wrong - own[_MEAN]) - DELTA
    own[_LEAST] = min(own[_LEAST], own[_SUM])
    own[_SUSPICION] -= 1
    if own[_COUNT] >= MIN_BEFORE and own[_SUM] - own[_LEAST] > THRESHOLD:
        own[_COUNT], own[_SUSPICION] = 0, SUSPECT_FOR
    return wrong and own[_SUSPICION] > 0


def _likeliest_guess(labels: I32, guesses: I32, entry: int, label: int, newest: I64) -> int:
    errors, best, most = 0, 0, 0
    while entry and errors < NEWEST_ERRORS:
        entry -= 1
        if labels[entry] == label != guesses[entry]:
            newest[errors], errors = guesses[entry], errors + 1
    for i in range(errors):
        count = 0
        for j in range(errors):
            count += newest[i] == newest[j]
        if count > most or (count == most and newest[i] < newest[best]):
            best, most = i, count
    return newest[best]


def _rise(log: LogState, label: int) -> tuple[int, int, int, float]:
    """At the likeliest point for one rate of confusion to have given way to a higher one.

    For each such point, `splits` gets its entry, and the own, guessed and wrong ones before it.
    """
    labels, guesses, splits = log.labels, log.guesses, log.splits
    guess = _likeliest_guess(labels, guesses, log.logged[0], label, splits)
    count, own, guessed, wrong, is_present = 0, 0, 0, 0, False
    for entry in range(log.logged[0]):
        is_own, is_guess, at = labels[entry] == label, guesses[entry] == guess, 4 * count
        splits[at], splits[at + 1], splits[at + 2], splits[at + 3] = entry, own, guessed, wrong
        count, own, guessed = count + (is_own & is_guess), own + is_own, guessed + is_guess
        wrong += is_own & (guesses[entry] != label)
        is_present |= labels[entry] == guess
    best, most, of_own, of_guessed = 0, 0.0, _fit(count, own), _fit(count, guessed)
    for i in range(count):
        before, guessed_before, earlier = splits[4 * i + 1], splits[4 * i + 2], splits[4 * i + 3]
        # Errors that only go to another class than they did are no rise.
        if before < MIN_BEFORE or (wrong - earlier) * before <= earlier * (own - before):
            continue
        errors, right = count - i, own - before - (wrong - earlier)
        if guess < 0 and errors < MIN_RATE_OF_NUMBERS * (own - before):
            continue
        # A backbone has its old samples by heart, so no trial on them could clear it.
        if log.unsteady and guess >= 0 and errors - right <= MIN_LEAD * math.sqrt(errors + right):
            continue
        evidence = _evidence(i, before, count, own, of_own)
        # A class that is new or growing takes samples from its neighbours, but its guesses get no
        # worse. One that has left the stream has no record to compare with.
        if is_present and evidence > most:
            evidence = min(evidence, _evidence(i, guessed_before, count, guessed, of_guessed))
        if evidence > most:
            best, most = i, evidence
    if count - best < MIN_ERRORS and most >= MIN_EVIDENCE:
        return NO_RISE
    start, before, hits, kept = splits[4 * best], splits[4 * best + 1], log.hits, 0
    for entry in range(start):
        hits[entry] = labels[entry] != guesses[entry]
    of_all = _dispersion(hits, start)
    for entry in range(start):
        hits[kept] = guesses[entry] == guess
        kept += labels[entry] == label
    most /= max(of_all, _dispersion(hits, before))
    if most < MIN_EVIDENCE:
        each = math.log(2 + own / count)  # about the most that one more error can add
        log.patience[label] = int((MIN_EVIDENCE - most) / each / 2)
        return NO_RISE
    return label, guess, int(log.arrivals[start]), (count - best) / (own - before)


def _evidence(hits: int, before: int, count: int, tries: int, of_all: float) -> float:
    """The log likelihood ratio of a rise, after so many hits in `before` of the tries."""
    if (count - hits) * before <= hits * (tries - before):
        return 0.0
    return _fit(hits, before) + _fit(count - hits, tries - before) - of_all


def _fit(hits: int, tries: int) -> float:
    """The log likelihood of so many hits, at their own rate."""
    rate = clipped(hits / max(tries, 1), 1e-9, 1 - 1e-9)
    return hits * math.log(rate) + (tries - hits) * math.log(1 - rate)


def _dispersion(hits: U8, count: int) -> float:
    """How many times as much their count differs between neighbouring blocks as by chance.

    Neighbours are compared, so that a learner's steady improvement does not count.
    """
    blocks = count // BLOCK
    if blocks < 4:
        return 1.0
    by_chance, steps, last = 0, 0, 0
    for block in range(blocks):
        found = 0
        for i in range(BLOCK):
            found += int(hits[count % BLOCK + block * BLOCK + i])
        by_chance += found * (BLOCK - found)
        steps += (found - last) * (found - last) * (block > 0)
        last = found
    return max(1.0, steps / (blocks - 1) / 2 / (by_chance / blocks / (BLOCK - 1) + 0.25))
