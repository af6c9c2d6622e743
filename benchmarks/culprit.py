"""keyrun's culprit search beside plain bisection, on simulated breakages."""

import argparse
import random

from keyrun.diagnose.culprit import Record, Search

HISTORY = 50


def simulate(breakages, seed, history):
    """Returns, for keyrun and for bisection, the share of right answers and the mean number of runs."""
    chance = random.Random(seed)
    totals = {"keyrun": [0, 0], "bisection": [0, 0]}
    for _ in range(breakages):
        changes, rate = chance.randint(16, 64), chance.uniform(0, 0.2)
        culprit = changes + 1 if chance.random() < 0.4 else chance.randint(1, changes)
        record = Record(history, sum(chance.random() < rate for _ in range(history)))
        for name, method in (("keyrun", search), ("bisection", bisect)):

            def passes(state, name=name, culprit=culprit, rate=rate):
                totals[name][1] += 1
                return state < culprit and chance.random() >= rate

            totals[name][0] += method(changes, record, passes) == culprit
    return {name: (right / breakages, runs / breakages) for name, (right, runs) in totals.items()}


def search(changes, record, passes):
    searching = Search(changes, record)
    while (state := searching.next_state()) is not None:
        searching.observe(state, passed=passes(state))
    return searching.best()[0][0]


def bisect(changes, _, passes):
    """It too runs the bad commit once more, or it could never answer "no culprit"."""
    if passes(changes):
        return changes + 1
    good, bad = 0, changes
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if passes(middle) else (good, middle)
    return bad


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--breakages", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    for history in (0, HISTORY):
        for name, (right, runs) in simulate(options.breakages, options.seed, history).items():
            print(f"{history:3} earlier runs known  {name:10} right {right:.2%}  mean runs {runs:.2f}")
