"""GitHub's real runner, fed by the stand-in."""

import json
import os

import pytest

from keyrun.model.units import GIB
from tests.support import microvm
from tests.support.clients.install import NODE_MODULES, program
from tests.support.github_runners import Step
from tests.support.pools import SETTINGS, GitHubPool
from tests.support.prepare import RUNNER
from tests.support.repo import Repo, wait_until
from tests.support.site import Site

pytestmark = pytest.mark.pools

ACTION = """
process.on("uncaughtException", (error) => { console.log(`::error::${error}`); process.exit(1); });
const cache = await import("%s/@actions/cache/lib/cache.js");
const matched = await cache.restoreCache(["out"], "deps-1");
console.log(`::error::${matched ? "restored" : "missed"}`);
if (!matched) await cache.saveCache(["out"], "deps-1");
// As actions/upload-artifact does.
const artifacts = "/twirp/github.actions.results.api.v1.ArtifactService/CreateArtifact";
await fetch(new URL(artifacts, process.env.ACTIONS_RESULTS_URL), {method: "POST"});
process.exit(0);
"""


def with_action(node):
    """Steps that lay a local action out, and use it. The package has only Node 16."""
    about = json.dumps({"name": "cache", "runs": {"using": "node20", "main": "main.mjs"}})
    return (
        f"""mkdir -p a /workspace/externals/node20/bin && ln -s {node} /workspace/externals/node20/bin/node
echo '{about}' >a/action.yml; cat >a/main.mjs <<'END'\n{ACTION % NODE_MODULES}\nEND""",
        Step(uses="./a"),
    )


def test_jobs_run_in_namespaces_share_the_cache_and_a_fork_runs_no_step(new_pool, hub):
    pool, node = new_pool(), os.path.realpath(program("node"))
    hub.release = RUNNER.read_bytes()
    pool.host("--mount", NODE_MODULES, "--mount", os.path.dirname(os.path.dirname(node)), cpus=8)
    tell = f"curl -sd '' {hub.runners_url}/twirp/a-step-ran"
    fork = pool.pull(tell, Step(tell, condition="always()"), Step(tell, condition="failure()"), fork=True, name="fork")
    saving = pool.queue(
        tell.replace("a-step-ran", "main-ran"), "mkdir out; echo from main >out/file", *with_action(node), name="save"
    )

    job = pool.of(saving, status="ended")
    assert (job["verdict"], saving.said) == ("passed", ["missed"])
    assert (job["cache"]["token_class"], job["cache"]["misses"]) == ("protected", 1)
    assert job["cache"]["saved_bytes"] > 0

    restoring = pool.pull(*with_action(node), 'echo "::error::$(cat out/file)"', name="restore")
    job = pool.of(restoring, verdict="passed")
    assert restoring.said == ["restored", "from main"]
    (restore,) = job["cache"]["restores"]
    assert (restore["key"], restore["tier"], restore["written_by"]) == ("deps-1", "node", "protected branches")
    called = [path.rpartition("/")[2] for _, path, _ in hub.requests if path.startswith("/twirp/")]
    assert called == ["main-ran", "CreateArtifact", "CreateArtifact"]

    refused = pool.of(fork, verdict="never_ran")
    assert refused["why"] == f"this job is from a fork, and the pool {pool.name} is trusted"
    assert refused["cache"] is None
    assert wait_until(lambda: fork.result)["conclusion"] == "failed"
    wait_until(pool.has_no_runners)


@pytest.mark.microvm
@pytest.mark.slow_guests
def test_a_job_runs_a_container_in_a_microvm(tmp_path, hub):
    vm = {"required": [], "keys": [microvm.key()]}
    with Site(tmp_path / "site", **SETTINGS | {"vm": vm, "lease": "30s"}, env={"KEYRUN_VM_ACCELERATOR": "tcg"}) as site:
        laptop = Repo(
            tmp_path, site.env | microvm.settings("pools") | {"KEYRUN_SERVER": site.url, "KEYRUN_TOKEN": site.owner}
        )
        image = laptop.json("vm", "push", microvm.image("pools"))["images"][0]["image"]
        pool = GitHubPool(site, hub, isolation="microvm", sizes=[{"name": "4c", "cpus": 1, "memory": GIB}])
        hub.release = RUNNER.read_bytes()
        pool.host(cpus=1)
        script = f"""
            echo "::error::$(id -un) $(sudo id -un) $(uname -r | grep -o cloud)"
            tar -C / -c bin/busybox | docker import - tiny
            echo mounted >file
            said=$(docker run --rm -v "$PWD:/w" tiny /bin/busybox sh -c \\
                'cat /w/file; /bin/busybox wget -qO- --post-data= {hub.runners_url}/twirp/from-a-container')
            echo "::error::$(echo $said)"
            exit 1
        """
        queued = pool.queue(script)
        job = pool.of(queued, status="ended", seconds=900)
        assert queued.said[:2] == ["task root cloud", 'mounted {"ok": true}'], job["why"]
        assert (job["verdict"], job["image"]) == ("code", image)
        assert job["box_command"].startswith(f"keyrun vm pull {image[:12]} && keyrun box --image {image[:12]} --cpus 1")
        wait_until(pool.has_no_runners)
