"""Where cache tokens come from, and what each entry says of its writer."""

import base64
import json

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from securesystemslib.dsse import Envelope
from securesystemslib.signer import SSlibKey

from tests.support.cache import Cached, Identity
from tests.support.cache_protocols import TURBO, sha
from tests.support.repo import Repo, clean_env, wait_until


def test_an_oidc_token_earns_the_class_of_the_code_that_its_job_runs(hosted):
    warm, main = {"workflow": "warm.yml"}, "refs/heads/main"
    expected = [
        ("protected", "push", main, {}),
        ("protected", "schedule", main, warm),
        ("protected", "workflow_dispatch", main, warm),
        ("pull-request", "workflow_dispatch", "refs/heads/work", warm),
        ("pull-request", "push", "refs/heads/work", {"ref_protected": "true"}),
        ("pull-request", "push", "refs/heads/main@verified", {}),
        ("pull-request", "merge_group", "refs/heads/gh-readonly-queue/main/pr-1", {}),
        ("pull-request", "pull_request", hosted.members, {}),
        ("fork", "pull_request", hosted.forked, {}),
        ("fork", "pull_request", "refs/pull/999/merge", {}),
        ("fork", "pull_request", main, {}),
        ("fork", "pull_request_review", hosted.members, {}),
        ("fork", "pull_request_target", main, warm),
        ("fork", "workflow_dispatch", main, {}),
        ("fork", "an event of next year", "refs/heads/work", {}),
        ("fork", "pull_request_target", "refs/heads/release/2", {}),
        ("release", "push", "refs/tags/main", {}),
        ("release", "workflow_dispatch", "refs/heads/release/2", warm),
    ]
    assert [
        (hosted.job(event, ref, **more).token_class, event, ref, more) for _, event, ref, more in expected
    ] == expected


def test_an_oidc_token_is_refused_unless_it_is_genuine_unused_and_for_this_server(hosted):
    def said(token, status=401, **body):
        return hosted.site.api("POST", "/cache/sessions", token, status, body).get("error", {}).get("message")

    said(good := hosted.oidc("push"), 200)
    claims = jwt.decode(hosted.oidc("push"), options={"verify_signature": False})
    refusals = {
        "exchanged already": good,
        "Signature verification failed": hosted.oidc("push", key=rsa.generate_private_key(65537, 2048)),
        "alg value is not allowed": jwt.encode(claims, None, "none", {"kid": "one"}),
        "has expired": hosted.oidc("push", exp=1),
        "is not for": hosted.oidc("push", aud="https://elsewhere.example.test"),
        "another repository than it was": hosted.oidc("push", repository_id="75"),
        "no repository here": hosted.oidc("push", iss=f"{hosted.provider.url}/other"),
    }
    for reason, token in refusals.items():
        assert reason in said(token)
    assert "/other/.well-known/openid-configuration" not in hosted.provider.requests
    assert "cannot act as protected" in said(hosted.oidc("pull_request", hosted.members), 403, token_class="protected")
    assert "cannot act as fork" in said(hosted.oidc("push", "refs/tags/v1"), 403, token_class="fork")


def test_a_hosted_job_needs_no_stored_secret_and_publishes_only_if_its_command_passes(hosted):
    reader = hosted.token("fork")
    for status in (3, 0):
        with hosted.gateway(
            None, status=status, env=hosted.provider.job(hosted.slug, "push", "refs/heads/main")
        ) as job:
            TURBO.put(job, "key", b"built")
            assert TURBO.get(reader, "key") is None
        assert (job.said, TURBO.get(reader, "key")) == ("", None if status else b"built")
    (writer,) = (each for each in hosted.stats()["writers"] if each["entries"])
    about = "CI run 9.1: push on refs/heads/main", "alice through OIDC", "finished"
    assert (writer["name"], writer["made_by"], writer["state"]) == about


def test_a_laptop_keeps_an_overlay_for_its_token_and_a_viewer_writes_nothing(repo):
    def session(token, status=200, **body):
        made = repo.site.api("POST", "/cache/sessions", token, status, {"repo": repo.name, **body})
        return Identity(repo.site, made.get("token"))

    mine, other, viewer = (repo.site.token(role) for role in ("member", "member", "viewer"))
    session(mine, 404)  # or each name that a member made up would bring another quota
    repo.token("fork")
    with repo.gateway(None, "--repo", repo.name, env={"KEYRUN_TOKEN": mine}, status=1) as job:
        TURBO.put(job, "key", b"mine")
    assert [TURBO.get(session(token), "key") for token in (mine, other, repo.site.owner)] == [b"mine", None, None]
    assert TURBO.put(session(viewer), "key", b"x").status_code == 403
    session(mine, 403, token_class="protected")
    session(repo.site.token("member", repositories=["another"]), 404)
    session(repo.site.token("worker", tier="protected"), 403)
    session("keyrun_unknown", 401)


def test_a_session_lives_no_longer_than_the_token_that_started_it(repo):
    made, for_jobs = repo.site.api("POST", "/tokens", body={"role": "agent"}), repo.token("protected", for_jobs=True)
    assert TURBO.put(for_jobs, "key", b"x").status_code == 401, "it would publish at once"
    agent, job = (
        Identity(repo.site, repo.site.api("POST", "/cache/sessions", token, body={"repo": repo.name})["token"])
        for token in (made["token"], for_jobs.token)
    )
    assert [TURBO.put(each, "key", b"x").status_code for each in (agent, job)] == [200, 200]
    repo.site.api("DELETE", f"/tokens/{made['id']}")
    for_jobs.end("revoked")
    assert [TURBO.put(each, "key", b"x").status_code for each in (agent, job)] == [401, 401]
    assert TURBO.get(repo.token("fork"), "key") is None


def test_jobs_of_one_token_share_an_overlay_only_if_they_are_given_one_scope(repo):
    def session(token, **body):
        return Identity(repo.site, repo.site.api("POST", "/cache/sessions", token, body=body)["token"])

    for_jobs, scoped = (repo.token("pull-request", for_jobs=True, **more).token for more in ({}, {"scope": "7"}))
    for token in (for_jobs, scoped):
        TURBO.put(session(token), token[-9:], b"written")
    assert [TURBO.get(session(token), token[-9:]) for token in (for_jobs, scoped)] == [None, b"written"]
    with repo.gateway(for_jobs, "--scope", "7") as job:
        TURBO.put(job, "key", b"of 7")
    readers = [session(for_jobs, scope="7"), session(for_jobs, scope="8"), session(for_jobs), session(scoped)]
    assert [TURBO.get(reader, "key") for reader in readers] == [b"of 7", None, None, None]


def test_a_purged_job_does_not_come_back_as_another_writer(repo):
    for_jobs = repo.token("protected", for_jobs=True)
    made = repo.site.api("POST", "/cache/sessions", for_jobs.token, body={})
    Identity(repo.site, made["token"], made["writer"]).purge()
    repo.site.api("POST", "/cache/sessions", for_jobs.token, 401, {"replaces": made["writer"]})

    with repo.gateway(for_jobs) as job:
        TURBO.put(job, "first", b"poison")
        wait_until(lambda: for_jobs.details()["entries"])
        (session,) = (each for each in repo.stats()["writers"] if each["kind"] == "session" and each["entries"])
        Identity(repo.site, None, session["writer"]).purge()
        TURBO.get(job, "key")
        assert "the cache refused this job" in job.process.stderr.readline()
        assert "only one that has lapsed is replaced" in job.process.stderr.readline()
        TURBO.put(job, "key", b"poison")
    assert TURBO.get(repo.token("fork"), "key") is None


def test_a_repository_that_is_removed_leaves_no_entry_for_the_next_of_its_name(hosted):
    TURBO.put(hosted.token("protected"), "key", b"theirs")
    hosted.site.api("DELETE", "/repos", repo=hosted.name)
    hosted.add()
    assert TURBO.get(hosted.job("push"), "key") is None


def test_a_job_cannot_publish_itself_and_one_that_has_expired_publishes_nothing(repo):
    job, late = repo.token("protected", job="build"), repo.token("protected", job="late", expires_in_s=1e-6)
    assert job.finish().status_code == 403
    assert "expired already" in late.end("finished", 409)["error"]["message"]


def test_every_entry_is_signed_and_names_its_writer(repo):
    TURBO.put(job := repo.token("protected", job="build"), "key", b"bytes")
    job.end("finished")
    details = job.details()
    envelope = Envelope.from_dict(json.loads(details["entries"][0]["envelope"]))
    (key_id,) = envelope.signatures
    envelope.verify([SSlibKey(key_id, "ed25519", "ed25519", {"public": details["public_key"]})], 1)
    said = json.loads(envelope.payload)
    assert said["subject"][0]["digest"] == {"sha256": sha(b"bytes")}
    about = {"writer": job.writer, "space": f"shared {repo.name}", "protocol": "turbo", "key": sha("key"), "size": 5}
    assert about.items() <= said["predicate"].items()


def test_a_token_has_the_claims_that_buildkit_looks_for(repo):
    for token_class, permissions in (("protected", [3]), ("pull-request", [3, 1]), ("fork", [1])):
        claims = json.loads(base64.urlsafe_b64decode(repo.token(token_class).token.split(".")[1] + "=="))
        assert claims["nbf"] < claims["exp"]
        assert [each["Permission"] for each in json.loads(claims["ac"])] == permissions


@pytest.mark.parametrize("place", ["anywhere", "on the server's machine"])
def test_the_commands(cached, tmp_path, place):
    remote = clean_env(tmp_path) | {"KEYRUN_SERVER": cached.url, "KEYRUN_TOKEN": cached.owner}
    shell, repo = Repo(tmp_path, remote if place == "anywhere" else cached.servers[0].env), Cached(cached, tmp_path)
    made = shell.json("cache", "token", "--repo", repo.name, "--class", "protected", "--job", "nightly")
    TURBO.put(Identity(cached, made["token"]), "key", b"12345")
    assert "is finished, and has 1 entry (5 B)" in shell.keyrun("cache", "finish", "--writer", made["writer"]).text
    reader = repo.token("fork")
    assert [TURBO.get(reader, key) for key in ("other", "key")] == [None, b"12345"]
    reader = reader.writer
    assert "50% of 2 look-ups hit, and restored 5 B" in shell.keyrun("cache", "stats", "--repo", repo.name).text
    said = shell.keyrun("cache", "purge", "--writer", made["writer"]).text
    assert "Removed 1 entry (5 B)" in said and reader in said
    if place == "anywhere":
        assert "turbo" in shell.keyrun("cache", "show", "--writer", reader).text
        assert shell.json("cache", "revoke", "--writer", reader)["state"] == "revoked"
        assert shell.json("cache", "purge", "--writer", "w-0", status=2)["error"]["code"] == "unknown_writer"
    wrong = shell.json("cache", "token", "--repo", "a b", "--class", "fork", status=2)["error"]
    assert wrong["message"].startswith("repo: ")
