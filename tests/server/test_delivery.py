"""From a merge on a real Gitea to a real registry and an environment's repository."""

import gzip
import io
import json
import re
import tarfile
import threading
from collections import Counter
from contextlib import ExitStack

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from playwright.sync_api import expect
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import SSlibKey

from tests.support import delivering
from tests.support.browser import PHONE, chromium, person, serious_violations, sign_in, window
from tests.support.delivering import Environment
from tests.support.gitea_site import Hosted
from tests.support.listening import listener, proxy
from tests.support.prepare import LOCK
from tests.support.repo import Repo, wait_until
from tests.support.site import Site

pytestmark = pytest.mark.delivery

CHECKS = """
    task(name = "test", kind = "test", run = "! grep bad app.txt", inputs = ["app.txt"])
    check("pr", tasks = ["lint"], required_on = ["main"])
    task(name = "lint", run = "true")
    check("merged", tasks = tests(), post_merge = True)
"""
BUNDLE = (
    CHECKS
    + """
    web = task("web", run = "mkdir out; bash build.sh > out/app", inputs = ["app.txt", "*.sh"], outputs = ["out"])
    task(name = "smoke", run = "! grep sick app.txt", inputs = ["app.txt"], level = "open")
    deliver("web", artifacts = [web], environment = "ENVIRONMENT")
"""
)
FILES = {"app.txt": "one\n", "build.sh": "cat app.txt"}
OLD = f"sha256:{'0' * 64}"
MANIFESTS = {
    "apps/web.yaml": "\ufeff# By hand.\r\nspec:   {image: 'PREFIX/web:1.0'}   # app\r\nother: PREFIX/web-two:1\r\n",
    "apps/canary.yaml": f"repository: PREFIX/web\ndigest: {OLD}  # keyrun: web",
}
PRODUCTION = {"name": "production", "is_production": True, "canary_file": "apps/canary.yaml", "canary_for_s": 0.1}


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with delivering.registry(tmp_path_factory.mktemp("registry")) as server:
        yield server


@pytest.fixture(scope="module")
def two_classes(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("delivering")) as site:
        site.add_worker("protected")
        yield site


def hosting(site, gitea, folder, environment="staging", **settings):
    return Hosted(site, gitea, folder, BUNDLE.replace("ENVIRONMENT", environment), FILES, **settings)


def reference_of(delivery):
    return "{image}@{digest}".format(**delivery["artifacts"][0])


def approve(site, delivery, name="An admin"):
    with person(site, "admin", name) as admin:
        assert admin.send_form(f"/deliveries/{delivery['delivery']}/approve").status_code == 303


def test_a_merge_becomes_an_image_with_provenance_and_a_pull_request(two_classes, gitea_server, registry, tmp_path):
    starlark = (
        'load("@keyrun//oci:v1", "oci_image")\n'
        + CHECKS.replace("\n    ", "\n")
        + """
built = task(name = "app", run = "mkdir out; tr a-z A-Z < app.txt > out/app", inputs = ["app.txt"], outputs = ["out"])
image = oci_image("image", files = {"/app": "out/app"}, deps = [built])
deliver("web", artifacts = {"web": image}, environment = "staging")
"""
    )
    hosted = Hosted(two_classes, gitea_server, tmp_path, starlark, FILES | {".keyrun/lock": LOCK.read_text()})
    project = hosted.project
    _, merge = hosted.land("work", {"app.txt": "two\n"})
    project.until_verified(merge)
    staging = Environment(hosted, registry.host, MANIFESTS)
    delivery = staging.newest("to be merged", 120, status="HELD", step="rollout", commit=merge)
    reference, digest = reference_of(delivery), delivery["artifacts"][0]["digest"]

    build, rebuild = (project.shown(step) for step in delivery["steps"][:2])
    assert [(run["tier"], run["lane"], run.ran) for run in (build, rebuild)] == [
        ("protected", "release", {"app", "image"})
    ] * 2
    with two_classes.records() as db:
        query = "SELECT count(DISTINCT worker) FROM executions WHERE id IN (?, ?)"
        for task in ("app", "image"):
            assert db.value(query, build.task(task)["execution"], rebuild.task(task)["execution"]) == 2

    (layer,) = registry.pull(reference, tmp_path / "pulled")["layers"]
    with tarfile.open(
        fileobj=io.BytesIO(gzip.decompress((tmp_path / "pulled" / layer["digest"][7:]).read_bytes()))
    ) as archive:
        assert archive.extractfile("app").read() == b"TWO\n"
    (signed,) = registry.envelopes(reference)
    public = load_pem_public_key(project.keyrun("provenance", "key").stdout)
    key, envelope = SSlibKey.from_crypto(public, signed["signatures"][0]["keyid"]), Envelope.from_dict(signed)
    envelope.verify([key], 1)
    statement = json.loads(envelope.payload)
    assert statement["subject"] == [{"name": f"{staging.prefix}/web", "digest": {"sha256": digest[7:]}}]
    assert statement["predicateType"] == "https://slsa.dev/provenance/v1"
    assert statement["predicate"]["buildDefinition"]["resolvedDependencies"][0]["digest"] == {"gitCommit": merge}
    envelope.payload = envelope.payload.replace(merge.encode(), b"0" * 40)
    with pytest.raises(VerificationError):
        envelope.verify([key], 1)
    assert project.json("provenance", "verify", reference)["statement"] == statement
    assert project.error("provenance", "verify", f"{staging.prefix}/web@{OLD}")["code"] == "unknown_image"

    project.api("POST", "/rerun")
    (pull,) = staging.pulls()
    assert reference in pull["body"] and staging.file("apps/web.yaml") == staging.first["apps/web.yaml"]
    staging.merge_newest()
    staging.newest(status="PASSED")
    assert staging.file("apps/web.yaml") == staging.first["apps/web.yaml"].replace(b"web:1.0", f"web@{digest}".encode())

    _, merge = hosted.land("docs", {"notes": "x"})
    staging.newest(f"those of {delivery['delivery']}", status="SKIPPED", commit=merge)
    registry.delete_provenance(reference)
    assert "no valid provenance" in project.json("provenance", "verify", reference, status=1)["problems"][0]
    assert len(staging.pulls()) == 1


@pytest.mark.slow_servers
def test_production_takes_approvals_a_date_outside_any_freeze_provenance_and_a_canary(
    two_classes, gitea_server, registry, tmp_path
):
    hosted = hosting(two_classes, gitea_server, tmp_path, "production")
    project, settings = hosted.project, PRODUCTION | {"canary_task": "smoke", "approvals": 2, "freezes": ["mon..sun"]}
    with listener(project) as team, chromium() as browser, window(browser) as page:
        production = Environment(hosted, registry.host, MANIFESTS, **settings)
        delivery = production.newest("needs 2 approvals", status="HELD", step="gates")
        assert wait_until(lambda: team)[0]["event"] == "delivery_waits"
        path = f"/deliveries/{delivery['delivery']}/approve"
        by_token = two_classes.http.post(
            two_classes.url + path, headers={"Authorization": f"Bearer {two_classes.owner}"}
        )
        with person(two_classes, "member") as member, person(two_classes, "admin", "Another") as admin:
            answers = [by_token, member.send_form(path), admin.send_form(path), admin.send_form(path)]
        with person(two_classes, "admin", "another") as on_a_phone:
            answers.append(on_a_phone.send_form(path))
        assert [each.status_code for each in answers] == [403, 403, 303, 409, 409]
        production.newest("and has 1")

        sign_in(page, two_classes, "admin")
        for name in ("Merges", "Deliveries", f"web of {project.name}"):
            page.get_by_role("link", name=name, exact=True).click()
        page.get_by_role("button", name="Approve these digests").click()
        expect(page.get_by_text("Production is frozen: mon..sun")).to_be_visible()
        assert not production.pulls()
        project.keyrun("environment", "set", "production", "--freeze", "2001-01-01..2001-01-31")
        for step in ("canary", "rollout"):
            production.newest("to be merged", step=step)
            assert production.file("apps/web.yaml") == production.first["apps/web.yaml"]
            production.merge_newest()
        expect(page.get_by_role("heading", level=1)).to_contain_text("Passed")
        steps = [row.split()[:2] for row in page.locator("#steps tbody tr").all_inner_texts()]
        assert steps == [
            ["Passed", step] for step in ["Build", "Rebuild", "Push", "Gates", "Canary", "Analysis", "Rollout"]
        ]
        page.set_viewport_size(PHONE)
        for address in (page.url, *(f"{two_classes.url}/{name}" for name in ("deliveries", "verified", "clusters"))):
            page.goto(address)
            assert (
                not serious_violations(page) and page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
            )
    good = {path: production.file(path) for path in MANIFESTS}
    assert good["apps/canary.yaml"] == production.first["apps/canary.yaml"].replace(
        OLD.encode(), delivery["artifacts"][0]["digest"].encode()
    )

    production.set(approvals=1, merges=True)
    delivery = production.newest("approval", commit=project.push("main", {"app.txt": "two\n"}))
    registry.delete_provenance(reference_of(delivery))
    approve(two_classes, delivery)
    production.newest("the registry has no valid provenance", status="FAILED", step="gates")
    assert len(production.pulls()) == 2

    approve(two_classes, production.newest("approval", commit=project.push("main", {"app.txt": "sick\n"})))
    delivery = production.newest('"smoke" did not pass', status="FAILED", step="rollback")
    assert [(each["step"], each["status"]) for each in delivery["steps"][-3:]] == [
        ("analysis", "FAILED"),
        ("rollout", "SKIPPED"),
        ("rollback", "PASSED"),
    ]
    assert [pull["title"].split()[:2] for pull in production.pulls()[2:]] == [["Canary", "web"], ["Roll", "back"]]
    assert {path: production.file(path) for path in MANIFESTS} == good
    production.newest(
        status="SKIPPED", commit=project.push("main", {"notes": "the same artifacts are not tried again"})
    )


@pytest.mark.slow_servers
def test_a_prometheus_query_judges_a_canary_and_no_data_is_no_pass(two_classes, gitea_server, registry, tmp_path):
    hosted = hosting(two_classes, gitea_server, tmp_path)
    project, settings = hosted.project, {"canary_file": "apps/canary.yaml", "canary_for_s": 1, "canary_max": 0.01}
    with delivering.prometheus(tmp_path / "prometheus") as url:
        staging = Environment(
            hosted, registry.host, MANIFESTS, canary_query="vector(0.5)", prometheus=url, merges=True, **settings
        )
        staging.newest("the query gave 0.5, which is above 0.01; the canary has its previous digests", status="FAILED")
        assert staging.file("apps/canary.yaml") == staging.first["apps/canary.yaml"]
        staging.set(canary_query="no_such_metric")
        project.keyrun("deliver", "run", "web", status=None)
        staging.newest("gives no data", status="FAILED")
        staging.set(canary_query="vector(0.001) or vector(1) > 2")
        project.keyrun("deliver", "run", "web", status=None)
        delivery = staging.newest(status="PASSED")
    assert reference_of(delivery).encode() in staging.file("apps/web.yaml")
    assert len(registry.envelopes(reference_of(delivery))) == 3, "each delivery adds its own provenance"
    registry.pull(reference_of(delivery), pulled := tmp_path / "pulled")
    (layer,) = json.loads((pulled / "manifest.json").read_text())["layers"]
    with tarfile.open(pulled / layer["digest"][7:]) as archive:
        assert archive.extractfile("out/app").read() == b"one\n"


def test_a_shared_result_and_a_build_that_is_not_reproducible_stop_it(two_classes, gitea_server, registry, tmp_path):
    starlark = BUNDLE.replace('"ENVIRONMENT"', '"staging", on = "manual"').replace('["lint"]', '["web"]')
    hosted = Hosted(two_classes, gitea_server, tmp_path, starlark, FILES)
    project, staging = hosted.project, Environment(hosted, registry.host, MANIFESTS)
    number, merge = hosted.land("work", {"app.txt": "two\n"})
    project.until_verified(merge)
    of_pull = project.verdict(project.head, pull_request=number)
    assert "of the shared tier" in project.error("deliver", "run", "web", "--rev", project.head)["message"]

    dry = project.using(KEYRUN_TOKEN=two_classes.token("member")).json("deliver", "run", "web", "--dry-run")
    built = project.shown(dry["steps"][0]).task("web")
    assert (built["source"], built["key"]) == ("ran", of_pull.task("web")["key"]), (
        "the pull request's result is not read"
    )
    assert (
        dry["status"] == "PASSED" and f"+spec:   {{image: '{reference_of(dry)}'}}" in dry["steps"][-1]["edit"]["diff"]
    )

    # As if a look-up had gone wrong.
    with two_classes.records() as db:
        db.execute(
            "UPDATE results SET execution = ? WHERE execution = ?",
            (of_pull.task("web")["execution"], built["execution"]),
        )
    stopped = project.json("deliver", "run", "web", status=1)
    assert (stopped["step"], "is of the shared tier" in stopped["why"]) == ("build", True)

    project.git("fetch", "-q", "origin")
    project.until_verified(project.push("main", {"build.sh": "cat app.txt; date +%s"}, start="origin/main"))
    said = project.keyrun("deliver", "run", "web", status=1).text
    assert re.search(r'FAILED  "web" is not reproducible: .* wrote out/app differently', said)
    layout = """echo {} > out/oci-layout; echo '{"manifests": [{"digest": "OLD"}]}' > out/index.json"""
    project.until_verified(project.push("main", {"build.sh": layout.replace("OLD", OLD)}))
    assert f"lacks the blob {OLD}" in project.json("deliver", "run", "web", "--dry-run", status=1)["why"]
    assert not registry.tags(f"{project.name}/web") and not staging.pulls()
    assert [each["event"] for each in project.notices()] == ["delivery_failed"] * 2


def test_one_class_of_workers_is_not_enough_and_a_delivery_can_be_canceled(single, gitea_server, registry, tmp_path):
    hosted = hosting(single, gitea_server, tmp_path)
    staging = Environment(hosted, registry.host, MANIFESTS)
    delivery = staging.newest("another token than the one that first built it", status="HELD", step="rebuild")
    assert hosted.project.error("deliver", "run", "web")["code"] == "conflict"
    hosted.project.keyrun("deliver", "cancel", delivery["delivery"])
    assert hosted.project.shown(staging.newest(status="CANCELED")["steps"][1])["status"] == "CANCELED"
    refused = {
        "production needs a canary": {"is_production": True},
        "either --canary-task or --canary-query": {"canary_file": "apps/canary.yaml"},
        "is no freeze": {"freezes": ["24.12.2026"]},
        'has no file "apps/none.yaml"': {"file": "apps/none.yaml"},
        "no protected branch": {"source": "work"},
    }
    for saying, settings in refused.items():
        assert saying in staging.set(400, **settings)["error"]["message"]
    assert "secret" not in hosted.project.keyrun("environment", "list", "--json").text + str(
        single.api("GET", "/audit-log")
    )


def test_two_environments_share_a_registry_and_a_plain_remote_gets_branches(scaled, registry, tmp_path):
    both = BUNDLE.replace("ENVIRONMENT", "a") + '    deliver("web-b", artifacts = [web], environment = "b")'
    project, second = scaled.project(tmp_path, both, FILES), scaled.add_worker("protected")
    prefix, remote = f"{registry.host}/{project.name}", tmp_path / "deploy.git"
    files = dict.fromkeys(("a", "b", "canary"), f"image: {prefix}/web:1\n")
    deploy = Repo.create(tmp_path / "deploy", project.env).write(files)
    deploy.commit()
    deploy.git("clone", "-q", "--bare", ".", str(remote))
    deploy.git("remote", "add", "origin", str(remote))
    project.watch(verified=False)
    for name, more in (("a", {"canary_file": "canary", "canary_task": "smoke", "canary_for_s": 3600}), ("b", {})):
        place = {"url": str(remote), "registry": prefix, "registry_login": delivering.LOGIN, "file": name}
        project.api("PUT", "/environments", body={"name": name, **place, **more})
    project.api("PATCH", "/repos", body={"verified": True})

    def newest(environment, saying):
        def found():
            listed = project.api("GET", "/deliveries")["deliveries"]
            return next((each for each in listed if each["environment"] == environment and saying in each["why"]), None)

        return wait_until(found, 0.2)

    def merge(delivery, step):
        deploy.git("pull", "-q", "--ff-only", "origin", f"keyrun/{step}-{delivery['delivery']}")
        deploy.git("push", "-q", "origin", "main")

    a, b = (newest(name, "to be merged") for name in "ab")
    assert len(registry.envelopes(reference_of(a))) == 2
    merge(a, "canary")
    newest("a", "its canary gets")
    project.keyrun("deliver", "cancel", a["delivery"])
    merge(newest("a", "keyrun/rollback"), "rollback")
    assert newest("a", "previous digests again")["status"] == "CANCELED"
    assert (deploy.path / "canary").read_text() == files["canary"]

    scaled.api("DELETE", f"/tokens/{second.token_id}")
    second.stop()
    assert newest("b", "has been revoked")["status"] == "FAILED"
    assert b["delivery"] not in deploy.git("ls-remote", "origin")
    assert not project.json("provenance", "verify", reference_of(b), status=1)["verified"]


@pytest.mark.slow_servers
def test_killing_the_server_after_each_write_repeats_no_push_revert_or_pull_request(gitea_server, registry, tmp_path):
    """It dies when the other side has done the write, and before it can hear of that."""
    writes, turn = Counter(), threading.Lock()

    def after(method, path, body, status):
        if path.endswith("git-receive-pack") and method == "POST":
            found = re.search(rb"[0-9a-f]{40} ([0-9a-f]{40}) (refs/\S+)\0", body)
            write = found and ("push", found[2].decode(), found[1].decode())
        elif method in ("POST", "PUT") and re.search(r"/(pulls|merge|comments|manifests/.*)$", path) and status != 405:
            write = "manifest" if "manifests" in path else path.rpartition("/")[2], path, json.loads(body).get("head")
        else:
            return False
        if write and status != 401:
            with turn:
                writes[write] += 1
                if writes[write] == 1 and is_armed:
                    site.servers[0].stop()
                    site.servers[0].start()
                    return True
        return False

    with ExitStack() as stack:
        site, is_armed = stack.enter_context(Site(tmp_path / "site", poll_forge="1s")), False
        site.add_worker("protected")
        forge, images = (stack.enter_context(proxy(to, after)) for to in (gitea_server.url, registry.url))
        hosted = hosting(site, gitea_server, tmp_path, through=forge, reverts="automatic", forge="gitea")
        project = hosted.project
        project.until_verified(project.head)
        bad, number = project.push("work", {"app.txt": "bad\n"}), hosted.open("work")
        hosted.status(bad, "keyrun/verdict", "success")
        canary = {"canary_file": "apps/canary.yaml", "canary_for_s": 0.1, "canary_task": "lint", "merges": True}
        staging = Environment(hosted, images.removeprefix("http://"), MANIFESTS, through=forge, **canary)
        is_armed = True
        wait_until(lambda: [pull["merged"] for pull in staging.pulls()] == [True, True], 0.3, 180)
        hosted.merge(number)
        wait_until(
            lambda: len(hosted.comments()) == 2 and sum(write[1].endswith("@verified") for write in list(writes)) == 2,
            0.3,
            180,
        )
        with turn:
            is_armed = False
        site.servers[0].ready()
        project.git("fetch", "-q", "origin")
        branch = project.until_verified(head := project.git("rev-parse", "origin/main"))
        staging.newest(status="SKIPPED", commit=head)
        assert [each["status"] for each in staging.deliveries()] == ["SKIPPED", "PASSED"]
        wait_until(lambda: all(s["state"] == "sent" for notice in project.notices() for s in notice["sendings"]), 0.2)

    assert set(writes.values()) == {1}, writes
    assert Counter(kind for kind, *_ in writes) == {"push": 6, "manifest": 2, "pulls": 4, "merge": 3, "comments": 2}
    assert [each["state"] for each in branch["culprits"]] == ["reverted"] and len(hosted.comments()) == 2
