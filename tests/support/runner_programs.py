#!/usr/bin/python3
"""Stand-ins for the runners' programs, by the name that this file is given. It runs in a sandbox, on the host's Python.

Each speaks just enough of its protocol to take one job and run its scripts. GitHub's real runner has tests of its own.
"""

import base64
import json
import os
import re
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request


def call(method, url, body=None, headers=None, data=None):
    headers = {"content-type": "application/json"} | (headers or {})
    request = urllib.request.Request(
        url, json.dumps(body).encode() if body is not None else data, headers, method=method
    )
    while True:
        try:
            with urllib.request.urlopen(request) as response:
                return response.read()
        except urllib.error.HTTPError as error:
            if error.code != 502:
                raise
        time.sleep(0.2)


def option(name):
    return sys.argv[sys.argv.index(name) + 1]


def run_all(scripts, env=None):
    """Returns whether they passed, and what they printed."""
    said = ""
    for script in scripts:
        if script == "HANG":
            os.kill(os.getpid(), 19)
        done = subprocess.run(
            ["bash", "-ec", script], env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        said += done.stdout
        if done.returncode:
            return False, said
    return True, said


def keep_calling(call_again):
    def repeat():
        while True:
            time.sleep(0.5)
            call_again()

    threading.Thread(target=repeat, daemon=True).start()


def github():
    files = json.loads(base64.b64decode(os.environ.pop("ACTIONS_RUNNER_INPUT_JITCONFIG")))
    url = json.loads(base64.b64decode(files[".runner"]))["serverUrl"]
    if os.environ.get("RUNNER_IS") == "broken":
        sys.exit("this version is deprecated")
    call("POST", f"{url}session", {})
    while not call("GET", f"{url}message"):
        pass
    job = json.loads(call("POST", f"{url}acquirejob", {}))
    keep_calling(lambda: call("POST", f"{url}renewjob", {}))
    context = {each["k"]: each["v"] for each in job["contextData"]["github"]["d"]}
    name, more = context["repository"].partition("/")[2], job["resources"]["endpoints"][0]["data"]
    os.makedirs(workspace := f"_work/{name}/{name}", exist_ok=True)
    os.chdir(workspace)
    env = os.environ | {"GITHUB_RUN_ID": context["run_id"]} | {k: v for k, v in more.items() if k.isupper()}
    # The hook ends its parent, which here is one more shell.
    hook = subprocess.Popen(
        ["bash", "-c", 'bash -e "$ACTIONS_RUNNER_HOOK_JOB_STARTED"; exit', "Runner.Worker"], env=env
    )
    scripts = [step["inputs"]["map"][0]["Value"] for step in job["steps"]]
    has_passed, said = run_all(scripts, env) if hook.wait() == 0 else (False, "")
    notes = [{"level": "notice", "message": line} for line in said.splitlines()]
    result = {"conclusion": "succeeded" if has_passed else "failed", "stepResults": [{"annotations": notes}]}
    call("POST", f"{url}completejob", result)


def protobuf_fields(data):
    def number():
        nonlocal data
        length = next(n for n, byte in enumerate(data, 1) if byte < 128)
        value, data = sum((byte & 127) << 7 * n for n, byte in enumerate(data[:length])), data[length:]
        return value

    found = {}
    while data:
        tag, value = number(), number()
        found[tag >> 3], data = (data[:value], data[value:]) if tag & 7 == 2 else (value, data)
    return found


def gitea():
    """It fetches in protobuf, as the real one does."""
    with open(option("--config")) as stream, open(json.load(stream)["runner"]["file"]) as own:
        state = json.load(own)
    url = f"{state['address']}/api/actions/runner.v1.RunnerService/"
    login = {"x-runner-uuid": state["uuid"], "x-runner-token": state["token"]}
    call("POST", f"{url}Declare", {"version": "v0", "labels": [state["labels"][0].partition(":")[0]]}, login)
    as_protobuf = login | {"content-type": "application/proto"}
    while not (task := protobuf_fields(call("POST", f"{url}FetchTask", None, as_protobuf, b"")).get(1)):
        time.sleep(0.2)
    number, workflow = (protobuf_fields(task)[field] for field in (1, 2))
    keep_calling(lambda: call("POST", f"{url}UpdateTask", {"state": {"id": number}}, login))
    has_passed, said = run_all(re.findall(r"- run: (.*)", workflow.decode()))
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    rows = [{"time": now, "content": line} for line in ["the runner had the job", *said.splitlines()]]
    call("POST", f"{url}UpdateLog", {"taskId": number, "index": 0, "rows": rows, "noMore": True}, login)
    ending = {"id": number, "result": "RESULT_SUCCESS" if has_passed else "RESULT_FAILURE", "stoppedAt": now}
    call("POST", f"{url}UpdateTask", {"state": ending}, login)


def forgejo():
    assert sys.argv[1] == "one-job"
    with open(option("--token-url").removeprefix("file://")) as stream:
        login = {"uuid": option("--uuid"), "token": stream.read(), "handle": option("--handle")}
    has_passed, said = run_all(json.loads(call("POST", f"{option('--url')}/runner/take", login)))
    call("POST", f"{option('--url')}/runner/finish", login | {"has_passed": has_passed, "log": said})


def gitlab():
    assert (sys.argv[1], option("--max-builds")) == ("run-single", "1")
    url, asking = f"{option('--url')}/api/v4/jobs", {"token": option("--token"), "system_id": "s_1"}
    while not (answer := call("POST", f"{url}/request", asking)):
        time.sleep(0.2)
    job = json.loads(answer)
    keep_calling(lambda: call("PUT", f"{url}/{job['id']}", {"token": job["token"], "state": "running"}))
    has_passed, said = run_all(job["steps"][0]["script"], os.environ | {"CI_SERVER_URL": option("--url")})
    call("PATCH", f"{url}/{job['id']}/trace", None, {"job-token": job["token"]}, said.encode())
    call("PUT", f"{url}/{job['id']}", {"token": job["token"], "state": "success" if has_passed else "failed"})


def buildkite():
    assert sys.argv[1] == "start" and "--reflect-exit-status" in sys.argv
    url = f"{option('--endpoint')}/jobs/{option('--acquire-job')}"
    login = {"authorization": f"Token {os.environ['BUILDKITE_AGENT_TOKEN']}"}
    has_passed, said = run_all([json.loads(call("PUT", f"{url}/acquire", {}, login))["command"]])
    call("PUT", f"{url}/finish", {"exit_status": int(not has_passed), "log": said}, login)
    sys.exit(not has_passed)


PROGRAMS = {"Runner.Listener": github, "gitea-runner": gitea, "forgejo-runner": forgejo}
PROGRAMS |= {"gitlab-runner": gitlab, "buildkite-agent": buildkite}

if __name__ == "__main__":
    PROGRAMS[os.path.basename(sys.argv[0])]()
