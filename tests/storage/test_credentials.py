"""Who asks a bucket: identities from `storage_options`, and as each cloud's own tools find them.

Every token and metadata service here is a mock on loopback.
"""

import base64
import copy
import gzip
import hashlib
import json
import multiprocessing
import pickle
import re
import subprocess
import sys
import traceback

import numpy as np
import pytest

import streamrec as sr
from streamrec.commit._delta_log import DeltaLog
from streamrec.commit._destination import open_destination
from streamrec.storage import _cloud, _credentials
from streamrec.storage._settings import StorageOptions
from streamrec.storage._urls import checked_location
from tests.support import azurite as azure
from tests.support.checkpoints import write_bundle, write_v1
from tests.support.clouds import CLOSED, set_cloud_variables
from tests.support.commands import run, run_process
from tests.support.frames import frames
from tests.support.s3 import ACCESS_KEY, SECRET_KEY, s3_variables
from tests.support.storage import WebServer, payloads

DATA = frames([b"record"])
LATER = "2999-01-01T00:00:00Z"


@pytest.fixture
def cloud(web, monkeypatch, tmp_path):
    """A mock that holds `bucket/a` in every cloud. `cloud.use(...)` replaces all the variables."""

    def use(**variables):
        endpoints = dict.fromkeys(("AWS_ENDPOINT_URL", "GOOGLE_BASE_URL", "AZURE_STORAGE_ENDPOINT"), web.url)
        usual = {"AWS_REGION": "us-east-1", "AZURE_STORAGE_ACCOUNT_NAME": "account"}
        set_cloud_variables(monkeypatch, endpoints | usual | {name: str(v) for name, v in variables.items()})
        monkeypatch.setenv("HOME", str(tmp_path))

    def askers():
        found = (headers["Authorization"] for path, headers in web.requests if path.startswith("/bucket/"))
        return {text and re.sub(r"AWS4.*Credential=([^/]+)/.*", r"\1", text) for text in found}

    web.files["/bucket/a"], web.use, web.askers = DATA, use, askers
    use()
    return web


@pytest.fixture
def tokens():
    """A mock of a token or metadata service."""
    with WebServer() as server:
        yield server


def as_json(**fields):
    return 200, json.dumps(fields).encode(), {"Content-Type": "application/json"}


def saved(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def instance_metadata(server):
    """The variables for an EC2 instance whose role has the key INSTANCE."""
    keys = {"AccessKeyId": "INSTANCE", "SecretAccessKey": "s", "Token": "t", "Expiration": LATER}
    server.answer = lambda request: as_json(**keys) if request.path.endswith("/role") else (200, b"role")
    return {"AWS_EC2_METADATA_DISABLED": "false", "AWS_EC2_METADATA_SERVICE_ENDPOINT": server.url}


@pytest.mark.parametrize("url", ["s3://bucket/a", "gs://bucket/a", "az://bucket/a"])
def test_a_public_bucket_opens_with_no_setup(cloud, url):
    assert payloads(url) == [b"record"]
    assert cloud.askers() == {None}
    cloud.status = lambda request: 403
    with pytest.raises(PermissionError, match="no credentials were found"):
        payloads(url)


@pytest.mark.parametrize("url", ["s3a://bucket/a", "S3://bucket/a", "gcs://bucket/a", "abfs://bucket/a"])
def test_other_spellings_of_the_schemes(cloud, url):
    assert payloads(url) == [b"record"]


def test_an_ec2_instance_uses_its_role_but_never_in_place_of_a_profile(cloud, tokens, tmp_path):
    config = saved(tmp_path / "config", "[profile empty]\nregion = us-east-1\n")
    variables = instance_metadata(tokens) | {"AWS_CONFIG_FILE": config}
    for profile, reason in (("empty", "has none"), ("absent", "could not be found")):
        cloud.use(**variables, AWS_PROFILE=profile)
        with pytest.raises(PermissionError, match=f"{profile}.* {reason}"):
            payloads("s3://bucket/a")
        cloud.use(**variables)
        with pytest.raises(PermissionError, match=f"<profile>.* {reason}"):
            payloads("s3://bucket/a", storage_options={"profile": profile})
    assert tokens.requests == cloud.requests == []
    assert payloads("s3://bucket/a") == [b"record"]
    assert cloud.askers() == {"INSTANCE"}


@pytest.mark.parametrize("profile", ["default", "keys", "process", "sso", "role", "pod"])
def test_aws_profiles(cloud, tokens, tmp_path, profile):
    def answer(request):
        if request.path.startswith("/federation/credentials"):
            assert request.headers["x-amz-sso_bearer_token"] == "login"
            keys = {"accessKeyId": "SSO", "secretAccessKey": "s", "sessionToken": "t", "expiration": 4e12}
            return as_json(roleCredentials=keys)
        action = re.search(r"Action=(\w+)", request.body.decode())[1]
        keys = {"AccessKeyId": "POD" if "Web" in action else "ROLE", "SecretAccessKey": "s"}
        keys |= {"SessionToken": "t", "Expiration": LATER}
        fields = "".join(f"<{name}>{value}</{name}>" for name, value in keys.items())
        result = f"<{action}Result><Credentials>{fields}</Credentials></{action}Result>"
        return 200, f"<{action}Response>{result}</{action}Response>".encode()

    printed = saved(tmp_path / "keys", '{"Version": 1, "AccessKeyId": "PROCESS", "SecretAccessKey": "s"}')
    role = "role_arn = arn:aws:iam::123456789012:role/reader"
    config = f"""
        [profile process]\ncredential_process = cat {printed}
        [profile sso]\nsso_start_url = {tokens.url}\nsso_region = us-east-1
        sso_account_id = 123456789012\nsso_role_name = reader
        [profile role]\n{role}\nsource_profile = keys
        [profile pod]\n{role}\nweb_identity_token_file = {saved(tmp_path / "token", "web-token")}
    """
    keys = "[{0}]\naws_access_key_id = {1}\naws_secret_access_key = s\n"
    login = json.dumps({"accessToken": "login", "expiresAt": LATER})
    saved(tmp_path / f".aws/sso/cache/{hashlib.sha1(tokens.url.encode()).hexdigest()}.json", login)
    tokens.answer = answer
    cloud.use(
        AWS_CONFIG_FILE=saved(tmp_path / "config", re.sub("(?m)^ +", "", config)),
        AWS_SHARED_CREDENTIALS_FILE=saved(
            tmp_path / "credentials", keys.format("default", "DEFAULT") + keys.format("keys", "KEYS")
        ),
        AWS_ENDPOINT_URL_STS=tokens.url,
        AWS_ENDPOINT_URL_SSO=tokens.url,
        **({} if profile == "default" else {"AWS_PROFILE": profile}),
    )
    done = run_process("count", "s3://bucket/a")  # botocore finds the home folder when it is imported.
    assert (done.stdout, done.stderr) == (b"1\n", b"")
    assert cloud.askers() == {profile.upper()}


def test_a_profile_brings_its_own_endpoint_and_region(cloud, tmp_path):
    lines = ["aws_access_key_id = OTHER", "aws_secret_access_key = s", "region = eu-north-1"]
    config = saved(tmp_path / "config", "\n".join(["[profile other]", *lines, f"endpoint_url = {cloud.url}"]))
    cloud.use(**s3_variables(CLOSED), AWS_CONFIG_FILE=config)
    assert payloads("s3://bucket/a", storage_options={"profile": "other"}) == [b"record"]
    assert all(re.search(r"=OTHER/\d+/eu-north-1/", h["Authorization"]) for _, h in cloud.requests)


def test_keys_that_were_replaced_are_found_after_a_refusal(cloud, tmp_path, monkeypatch):
    def issue(key):
        cloud.status = lambda request: None if f"={key}/" in request.headers["Authorization"] else 403
        return saved(tmp_path / "keys", f"[default]\naws_access_key_id = {key}\naws_secret_access_key = s\n")

    monkeypatch.setattr(_cloud, "_LOOK_AGAIN_SECONDS", 0)
    cloud.use(AWS_SHARED_CREDENTIALS_FILE=issue("OLD"))
    with sr.RecordFile("s3://bucket/a") as file:
        assert file[0] == b"record"
        issue("NEW")
        with pytest.raises(PermissionError):
            file[0]
        assert file[0] == b"record"


def test_a_buckets_region_is_discovered(cloud, monkeypatch):
    def answer(request):
        if "/eu-west-2/" not in request.headers.get("Authorization", ""):
            return 301, b"", {"x-amz-bucket-region": "eu-west-2"}

    cloud.answer = answer
    cloud.use(**s3_variables(cloud.url))
    with pytest.raises(OSError, match=r"another region: .*'region'"):  # It is final, so this does not wait.
        payloads("s3://bucket/a", io_retries=None)
    assert payloads("s3://bucket/a", storage_options={"region": "eu-west-2"}) == [b"record"]
    monkeypatch.delenv("AWS_REGION")
    assert payloads("s3://bucket/a") == [b"record"]

    # On Amazon itself the bucket's answer outranks AWS_REGION. No client is made, so nothing is sent there.
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setattr(_credentials, "AWS_ENDPOINT", cloud.url)
    assert _credentials.for_s3("bucket", StorageOptions.of(None)).config["region"] == "eu-west-2"


def google_user(token_uri):
    names = ("client_id", "client_secret", "refresh_token")
    return json.dumps({"type": "authorized_user", "token_uri": token_uri, **dict.fromkeys(names, "x")})


def test_a_gcloud_login_gets_its_token_though_the_reply_is_compressed(cloud, tokens, tmp_path, monkeypatch):
    def answer(request):
        status, body, headers = as_json(access_token="user", expires_in=3600)
        if "gzip" in request.headers.get("Accept-Encoding", ""):
            return status, gzip.compress(body), headers | {"Content-Encoding": "gzip"}
        return status, body, headers

    tokens.answer = answer
    saved(tmp_path / "gcloud/application_default_credentials.json", google_user(tokens.url))
    monkeypatch.setattr("google.oauth2.credentials._GOOGLE_OAUTH2_TOKEN_ENDPOINT", tokens.url)
    monkeypatch.setattr("google.auth._cloud_sdk.get_project_id", lambda: "project")  # It runs gcloud.
    cloud.use(CLOUDSDK_CONFIG=tmp_path / "gcloud")
    assert payloads("gs://bucket/a") == [b"record"]
    assert cloud.askers() == {"Bearer user"}


def test_google_identity_federation(cloud, tokens, tmp_path):
    account = {
        "type": "external_account",
        "audience": "//iam/locations/global/pool",  # With a project's number, the library looks that up.
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": tokens.url,
        "credential_source": {"file": str(saved(tmp_path / "token", "outside-token"))},
    }
    tokens.answer = lambda request: as_json(access_token="federated", expires_in=3600)
    cloud.use(GOOGLE_APPLICATION_CREDENTIALS=saved(tmp_path / "account.json", json.dumps(account)))
    assert payloads("gs://bucket/a") == payloads("gs://bucket/a", storage_options={"anonymous": True})
    assert cloud.askers() == {"Bearer federated", None}


def test_a_google_service_account_from_the_options(cloud, tokens, tmp_path):
    trustme = pytest.importorskip("trustme", reason="needs trustme, which makes keys")
    key = trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes().decode()
    account = {"type": "service_account", "client_email": "a@b", "private_key": key, "token_uri": tokens.url}
    tokens.answer = lambda request: as_json(access_token="service", expires_in=3600)
    cloud.use(GOOGLE_BEARER_TOKEN="ambient")
    path = saved(tmp_path / "account.json", json.dumps(account))
    for options in ({"service_account": path}, {"service_account_key": path.read_text()}):
        assert payloads("gs://bucket/a", storage_options=options) == [b"record"]
    assert cloud.askers() == {"Bearer service"}


def test_a_google_machine_uses_its_metadata_service(cloud, tokens):
    def answer(request):
        status, body, headers = as_json(access_token="machine", expires_in=3600, email="a@b", scopes=[])
        return status, body, headers | {"Metadata-Flavor": "Google"}

    tokens.answer, host = answer, tokens.url.removeprefix("http://")
    cloud.use(NO_GCE_CHECK="false", GCE_METADATA_HOST=host, GCE_METADATA_IP=host, GOOGLE_CLOUD_PROJECT="p")
    assert run_process("count", "gs://bucket/a").stdout == b"1\n"  # The library reads these at import.
    assert cloud.askers() == {"Bearer machine"}


@pytest.mark.parametrize("content", [None, "{", "{}"])
def test_google_credentials_that_are_named_and_unusable_are_an_error(cloud, tmp_path, content):
    path = saved(tmp_path / "named", content) if content else tmp_path / "named"
    with pytest.raises(PermissionError, match="no credentials"):
        payloads("gs://bucket/a", storage_options={"service_account": path})
    cloud.use(GOOGLE_APPLICATION_CREDENTIALS=path)
    with pytest.raises(PermissionError, match="no credentials"):
        payloads("gs://bucket/a")
    assert cloud.requests == []


def test_a_token_service_that_is_busy_is_tried_again_and_one_that_refuses_is_not(cloud, tokens, tmp_path):
    def provide():
        return {"token": next(outcomes)(), "expires_at": None}

    def busy():
        raise ConnectionResetError(104, "reset")

    outcomes = iter([busy, lambda: "provided"])
    assert payloads("gs://bucket/a", storage_options={"credential_provider": provide}) == [b"record"]
    assert cloud.askers() == {"Bearer provided"}

    tokens.answer = lambda request: (400, b'{"error": "invalid_grant"}')
    account = {
        "type": "external_account",
        "audience": "a",
        "subject_token_type": "t",
        "token_url": tokens.url,
    }
    account["credential_source"] = {"file": str(saved(tmp_path / "token", "outside-token"))}
    cloud.use(GOOGLE_APPLICATION_CREDENTIALS=saved(tmp_path / "account.json", json.dumps(account)))
    with pytest.raises(PermissionError, match="invalid_grant"):
        payloads("gs://bucket/a", io_retries=None)


def test_azure_managed_identities(cloud, tokens):
    def answer(request):
        client = re.search(r"client_id=(\w+)", request.path)
        return as_json(
            access_token=client[1] if client else "machine", expires_on=4_000_000_000, resource="r"
        )

    tokens.answer = answer
    cloud.use(IDENTITY_ENDPOINT=tokens.url, IDENTITY_HEADER="x", AZURE_TOKEN_CREDENTIALS="prod")
    assert payloads("az://bucket/a") == payloads("az://bucket/a", storage_options={"client_id": "named"})
    assert cloud.askers() == {"Bearer machine", "Bearer named"}

    tokens.answer = lambda request: (400, b'{"error": "invalid_request"}')
    cloud.requests.clear()
    with pytest.raises(PermissionError, match="no credentials"):
        payloads("az://bucket/a", storage_options={"client_id": "unknown"})
    assert cloud.requests == []


def test_an_azure_workload_identity(cloud, secure_web, tmp_path, monkeypatch):
    secure_web.answer = lambda request: as_json(access_token="pod", expires_in=3600, token_type="Bearer")
    token_file = saved(tmp_path / "token", "outside-token")
    cloud.use(AZURE_AUTHORITY_HOST=secure_web.url, AZURE_FEDERATED_TOKEN_FILE=token_file)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(secure_web.ca_bundle))
    assert payloads("az://bucket/a", storage_options={"client_id": "c", "tenant_id": "t"}) == [b"record"]
    assert cloud.askers() == {"Bearer pod"}


def test_azurite_by_connection_string_key_and_host(azurite, azure_url, monkeypatch):
    azurite.put(f"{azure_url}/a", DATA)
    hadoop = azure_url.replace("az://", "abfss://").replace(
        azure.CONTAINER, f"{azure.CONTAINER}@{azure.ACCOUNT}.dfs.core.windows.net"
    )
    with sr.read_records(hadoop) as records:  # The variables give this account's endpoint.
        assert [record.path for record in records] == [f"{hadoop}/a"]
    set_cloud_variables(monkeypatch, {"AZURE_STORAGE_CONNECTION_STRING": azurite.connection_string})
    assert payloads(azure_url) == [b"record"]
    command_line = {"AZURE_STORAGE_ACCOUNT": azure.ACCOUNT, "AZURE_STORAGE_KEY": azure.ACCOUNT_KEY}
    set_cloud_variables(monkeypatch, command_line | {"AZURE_STORAGE_ENDPOINT": azurite.endpoint})
    assert payloads(azure_url) == [b"record"]

    set_cloud_variables(monkeypatch, {"AZURE_STORAGE_ACCOUNT_NAME": "other", "AZURE_STORAGE_TOKEN": "other"})
    assert payloads(azure_url, storage_options={"connection_string": azurite.connection_string}) == [
        b"record"
    ]
    azurite.make_container("public", public=True)
    azurite.put("az://public/data/a", DATA)
    public = {"account_name": azure.ACCOUNT, "endpoint": azurite.endpoint}  # Not with the other's token.
    assert payloads("az://public/data", storage_options=public) == [b"record"]
    with pytest.raises(PermissionError):
        payloads(azure_url, storage_options=public)


@pytest.mark.parametrize(
    ("scheme", "options", "asker"),
    [
        ("s3", {"key": "MINE", "secret": "s"}, "MINE"),
        ("s3", {"AWS_ACCESS_KEY_ID": "MINE", "aws_secret_access_key": "s"}, "MINE"),
        ("s3", {"anon": True}, None),
        ("gs", {"token": "mine"}, "Bearer mine"),
        ("gs", {"anonymous": "true"}, None),
        ("az", {"token": "mine"}, "Bearer mine"),
        ("az", {"sas_token": "?sig=mine"}, None),
        ("az", {"anonymous": True}, None),
    ],
)
@pytest.mark.parametrize("client", ["obstore", "deltalake"])
def test_options_take_nothing_of_the_environments_identity(cloud, scheme, options, asker, client):
    cloud.use(
        **s3_variables(CLOSED),
        AWS_ENDPOINT_URL_S3=CLOSED,
        AWS_SESSION_TOKEN="ambient",
        GOOGLE_BASE_URL=CLOSED,
        GOOGLE_BEARER_TOKEN="ambient",
        AZURE_STORAGE_ENDPOINT=CLOSED,
        AZURE_STORAGE_ACCOUNT_KEY=base64.b64encode(b"ambient").decode(),
    )
    url = checked_location(f"{scheme}://bucket/a", options | {"endpoint": cloud.url})
    if client == "obstore":
        assert payloads(url) == [b"record"]
    else:
        pytest.importorskip("deltalake", reason="needs the delta extra")
        cloud.status = lambda request: 403
        is_refused = "sas_token" in options or (scheme, asker) == ("gs", "Bearer mine")
        with pytest.raises(sr.SinkError if is_refused else PermissionError, match="deltalake"):
            DeltaLog(open_destination(url)).live_files()
        if is_refused:
            assert not cloud.requests
            return
    assert cloud.askers() == {asker}
    assert not any("ambient" in str(headers) for _, headers in cloud.requests)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"regoin": "hunter2"}, ValueError, "did you mean 'region'"),
        ({"access_key_id": "hunter2"}, ValueError, "needs secret_access_key"),
        ({"access_key_id": "", "secret_access_key": ""}, TypeError, "not empty"),
        ({"profile": "hunter2", "anonymous": True}, ValueError, "two identities"),
        ({"anonymous": "hunter2"}, TypeError, "true or false"),
        ({"token": "hunter2"}, ValueError, "S3 needs access_key_id"),
        ({"account_key": "hunter2"}, ValueError, "account_key.* not for s3"),
        ("hunter2", TypeError, "must be a mapping"),
    ],
)
def test_wrong_options_are_refused_and_not_quoted(cloud, options, kind, message):
    with pytest.raises(kind, match=message) as raised:
        payloads("s3://bucket/a", storage_options=options)
    assert "hunter2" not in str(raised.value) and cloud.requests == []


@pytest.fixture
def options(s3, cloud):
    """The only way to the real server. The environment leads to `cloud`, which must get no request."""
    cloud.use(**s3_variables(cloud.url))
    yield {"endpoint": s3.endpoint, "access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
    assert cloud.requests == []


def test_options_reach_every_file_of_a_source(s3, s3_url, options):
    for name in ("t-00000-of-00001", "sub/events.out.tfevents.1", "sub/other", "notes.txt"):
        s3.put(f"{s3_url}/{name}", DATA)
    sources = [s3_url, f"{s3_url}/t@1", f"{s3_url}/s*/o*", f"{s3_url}/sub/other"]
    assert len(payloads(sources, storage_options=options)) == 6
    url = f"{s3_url}/sub/other"
    assert sr.write_index(url, storage_options=options) == 1
    assert s3.get(f"{s3_url}/sub/.other.srindex")
    for index in (None, f"{s3_url}/sub/.other.srindex"):
        with sr.RecordFile(url, index=index, storage_options=options) as file:
            assert file[0] == b"record"


def test_options_reach_checkpoints_graphs_and_op_lists(s3, s3_url, options, tmp_path):
    write_bundle(tmp_path / "ckpt-1", {"weight": np.float32([1, 2])})
    (tmp_path / "old").mkdir()
    write_v1(tmp_path / "old/m-00000-of-00001", {"weight": np.float32([1, 2])})
    saved(tmp_path / "checkpoint", 'model_checkpoint_path: "ckpt-1"')
    saved(tmp_path / "graph.pbtxt", 'node { name: "a" op: "NoOp" }')
    saved(tmp_path / "ops/A.pbtxt", 'op { name: "A" }')
    for path in tmp_path.rglob("*"):
        if path.is_file():
            s3.put(f"{s3_url}/{path.relative_to(tmp_path)}", path.read_bytes())
    name, keyword = "weight", {"storage_options": options}
    for end in ("", "/checkpoint", "/ckpt-1", "/ckpt-?", "/ckpt-1.data-00000-of-00001", "/old", "/old/m"):
        assert sr.checkpoint.CheckpointReader(s3_url + end, **keyword).get_tensor(name).tolist() == [1, 2]
    with sr.checkpoint.read_tensors(s3_url, name, **keyword) as tensors:
        assert [array.tolist() for _, array in tensors] == [[1, 2]]
    assert sr.ingest_blocking(sr.checkpoint.Source(s3_url, name, **keyword), lambda _: None).records == 1
    sr.checkpoint.export_safetensors(s3_url, f"{s3_url}/out/", **keyword, dest_storage_options=options)
    assert s3.get(f"{s3_url}/out/model.safetensors")
    assert sr.graph.load(f"{s3_url}/graph.pbtxt", **keyword).node[0].name == "a"
    assert list(sr.ops.read_history(f"{s3_url}/ops", **keyword)) == ["A"]
    assert sr.ops.read_ops(f"{s3_url}/ops/A.pbtxt", **keyword)[0].name == "A"

    flags = [f"--storage-option={key}={value}" for key, value in options.items()]
    to_flags = [flag.replace("--", "--to-", 1) for flag in flags]
    for command in (
        ["ckpt", "export", s3_url, "--to", f"{s3_url}/out2/", *to_flags],
        ["graph", "decode", f"{s3_url}/graph.pbtxt"],
        ["ops", "history", f"{s3_url}/ops"],
    ):
        run(*command, *flags)


def first_record(file):
    return file[0]


def test_options_are_in_no_pickle_or_repr_but_reach_workers(s3, s3_url, options):
    s3.put(url := f"{s3_url}/a", DATA)
    with sr.RecordFile(url, storage_options=options) as file:
        stored = pickle.dumps(file)
        shown = stored + repr(vars(file)).encode() + repr(StorageOptions.of(options)).encode()
        assert not any(value.encode() in shown for value in options.values())
        with pytest.raises(ValueError, match="pickles leave storage_options out"):
            pickle.loads(stored)[0]
        with copy.deepcopy(file) as twin:
            assert twin[0] == b"record"
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert pool.apply(first_record, (file,)) == b"record"
    portable = checked_location(url, StorageOptions.of(options).portable())
    assert payloads(pickle.loads(pickle.dumps(portable))) == [b"record"]


def test_options_are_in_no_error_log_or_cursor(s3, s3_url, options, tmp_path, caplog):
    s3.put(f"{s3_url}/a", DATA)
    source = checked_location(s3_url, options)
    sr.ingest_blocking(source, sr.sinks.Safetensors(tmp_path), sr.Payloads(), provenance=True)
    shown = repr([path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()])
    wrong = [options | {"secret_access_key": "hunter2"}, options | {"endpoint": CLOSED}]
    for each in wrong:
        with pytest.raises(OSError) as raised:
            payloads(checked_location(s3_url, each), io_retries=1)
        shown += "".join(traceback.format_exception(raised.value))
    assert [value for each in wrong for value in each.values() if value in shown + caplog.text] == []


def test_a_forked_child_says_to_spawn_and_its_parent_goes_on(s3, s3_url):
    s3.put(f"{s3_url}/a", DATA)
    script = """if True:
        import os, sys, streamrec as sr
        def count_in_child():
            if os.fork() == 0:
                try:
                    print(sr.count_records(sys.argv[1]), flush=True)
                except sr.Error as error:
                    print("spawn" in str(error), flush=True)
                os._exit(0)
            os.wait()
        for _ in range(2):
            count_in_child()
            print(sr.count_records(sys.argv[1]), flush=True)
    """
    done = subprocess.run([sys.executable, "-c", script, s3_url], capture_output=True, text=True, timeout=90)
    assert done.stdout.split() == ["1", "1", "True", "1"], done.stderr
