import base64

VALUE = "correct horse battery staple"
DEFINITIONS = """
    deploy = task(
        name = "deploy", level = "open", secrets = ["KEY"], outputs = ["out"],
        run = 'echo "is $KEY"; echo -n "$KEY" | base64; echo "$KEY" > out; test "${#KEY}" = 28',
    )
    task(name = "below", run = "cat out", deps = [deploy])
    task(name = "thief", level = "open", secrets = ["KEY"], run = "true")
    task(name = "plain", run = "! env | grep KEY=")
    check("merged", tasks = ["below", "plain"], post_merge = True)
    check("steal", tasks = ["thief"], post_merge = True)
    check("pr", tasks = ["below"])
"""


def test_a_secret_goes_only_to_its_task_after_a_merge_and_is_masked(site, tmp_path):
    project = site.project(tmp_path, DEFINITIONS).watch(release=["release/*"])
    assert "no secret KEY is bound" in project.verdict(check="merged").task("deploy")["message"]
    project.keyrun("secret", "set", "KEY", "--task", "deploy", stdin=f"\ufeff{VALUE}\r\n".encode())
    commit = project.push("main")
    run = project.verdict(commit, check="merged")
    assert (run["status"], run.ran) == ("PASSED", {"deploy", "below"})
    logs = [site.api("GET", "/log", run=run["run"], task=task)["text"] for task in ("deploy", "below")]
    assert [log.split("\n")[0] for log in logs] == ["is ***", "***"]
    assert base64.b64encode(VALUE.encode()).decode()[:16] not in logs[0]
    assert "no secret KEY is bound" in project.verdict(commit, check="steal").task("thief")["message"]

    # What is built on it stays in its run, though its key is the same each time.
    later = project.verdict(project.push("main"), check="merged")
    assert (later.task("below")["key"], later.ran) == (run.task("below")["key"], {"deploy", "below"})
    assert project.api("POST", "/results/lookup", body={"digests": [run.task("below")["key"]]})["results"] == []
    member, tree = site.token("member"), run.task("deploy")["outputs"]
    site.api("GET", "/outputs", member, 403, run=run["run"], task="deploy")
    site.api("GET", "/sandbox", member, 403, run=run["run"], task="below")
    assert site.request("POST", f"/runs/{run['run']}/blobs", member, json={"digests": [tree]}).content == b""

    on_release = project.verdict(project.push("release/1"), check="merged")
    assert (on_release["lane"], on_release.task("deploy")["verdict"]) == ("release", "machine")
    on_branch = project.verdict(project.push("work"))
    assert (on_branch["status"], on_branch.task("deploy")["verdict"]) == ("FAILED", "never_ran")
    assert (
        '"deploy" was skipped: it has secrets' in site.api("GET", "/failures", run=on_branch["run"])["error"]["message"]
    )
    assert project.run("deploy", status=2).task("deploy")["verdict"] == "never_ran"
    project.api("PUT", "/secrets", status=400, body={"name": "KEY", "value": VALUE, "task": "deploy", "branch": "work"})

    with site.records() as db:
        assert VALUE not in repr(db.execute("SELECT * FROM secrets"))
    entries = [entry for entry in site.api("GET", "/audit-log")["entries"] if entry["repo"] == project.name]
    assert [entry["action"] for entry in entries].count("secret.release") == 2
    assert VALUE not in repr(
        [entries, project.json("secret", "list"), *(each.lines for each in (*site.servers, *site.workers))]
    )
    assert project.json("secret", "delete", "KEY")["secrets"] == []
