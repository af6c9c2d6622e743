"""A small graph of tasks, and what each must give for a commit's files, worked out with none of keyrun's code."""

import hashlib
import json

SIZE = 100_000
# `left` and `right` hide a failed write, as careless scripts do.
DEFINITIONS = f"""
    left = task(name = "left", run = "yes $(cat l) | head -c {SIZE} > left || true", inputs = ["l"], outputs = ["left"])
    right = task(name = "right", run = "sleep 1; yes $(cat r) | head -c {SIZE} > right || true",
                 inputs = ["r"], outputs = ["right"])
    both = task(name = "both", run = "cat left right | sha256sum > both", deps = [left, right], outputs = ["both"])
    task(name = "test", kind = "test", run = "test -s both; grep -qx good mood", inputs = ["mood"], deps = [both])
    check("pr", tasks = tasks(), required_on = ["main"])
    check("merged", tasks = tasks(), post_merge = True)
"""
TASKS = ("left", "right", "both", "test")


def output_bytes(files):
    """By task. Each writes one file, which has its name."""
    left, right = ((f"{files[name]}\n".encode() * SIZE)[:SIZE] for name in "lr")
    return {"left": left, "right": right, "both": f"{sha256(left + right)}  -\n".encode()}


def output_trees(files):
    listings = {name: [[name, "100644", sha256(data), len(data)]] for name, data in output_bytes(files).items()}
    return {name: sha256(json.dumps(listings.get(name, []), separators=(",", ":")).encode()) for name in TASKS}


def verdicts(files):
    return dict.fromkeys(TASKS, "passed") | ({} if is_good(files) else {"test": "code"})


def is_good(files):
    return files["mood"] == "good"


def sha256(data):
    return hashlib.sha256(data).hexdigest()
