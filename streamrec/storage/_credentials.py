"""Who asks, and where: a bucket's settings, from `storage_options` or as the cloud's own tools find them.

The order is the same for each cloud: an identity in the options, then the environment and the cloud's files
and metadata service, and last no identity at all, which is what opens a public bucket. An identity that was
named and does not work is an error. obstore always adds the environment's settings to those that it is
given, so an identity from the options is handed over as a credential provider, which outranks them.
"""

from __future__ import annotations

import errno
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

from streamrec.storage import _http
from streamrec.storage._settings import StorageOptions

AWS_ENDPOINT = "https://s3.amazonaws.com"

_AWS_SETTINGS = (
    "request_payer", "virtual_hosted_style_request", "server_side_encryption", "sse_kms_key_id",
    "sse_customer_key_base64",
)  # fmt: skip
# botocore hands out keys that may have only 10 minutes left, so they are kept for less than that.
_AWS_KEYS_LAST = timedelta(minutes=9)
_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
# The variables by which obstore itself finds an identity, and from which it never falls back.
_GOOGLE_IDENTITY = re.compile(r"GOOGLE_(BEARER_TOKEN|SERVICE_ACCOUNT(_PATH|_KEY)?)|SERVICE_ACCOUNT")
_AZURE_SECRET = re.compile(r"AZURE_STORAGE_((ACCOUNT|ACCESS|MASTER|SAS)_KEY|(SAS_)?TOKEN)")
_AZURE_IDENTITY = re.compile(
    r"AZURE_(STORAGE_)?(CLIENT_ID|OBJECT_ID|MSI_\w+|USE_AZURE_CLI|USE_EMULATOR|FABRIC_\w+|CREDENTIAL_TYPE)"
)
# The libraries' errors that say that a service could not be reached, or is busy.
_PASSING = re.compile(
    r"Connect|Timeout|TransportError|HTTPClientError|ServiceRe(quest|sponse)Error|MetadataRetrieval|Throttl"
)


@dataclass
class Settings:
    """Arguments for one of obstore's stores."""

    config: dict[str, Any] = field(default_factory=dict)
    provider: Callable[[], Any] | None = None
    endpoint: str | None = None
    ca_bundle: str | None = None
    found_nothing: bool = False  # It is anonymous only because no credentials were found.

    def be_anonymous(self, *, found_nothing: bool = False) -> None:
        self.config["skip_signature"], self.found_nothing = True, found_nothing

    def use(self, provider: Callable[[], Any]) -> None:
        self.config["skip_signature"], self.provider = False, provider

    def use_constant(self, **credential: str | None) -> None:
        self.use(lambda: {**credential, "expires_at": None})

    def use_library(self, provider: Callable[[], Any]) -> None:
        def provide() -> Any:
            with library_errors():
                return provider()

        self.use(provide)


@contextmanager
def library_errors() -> Iterator[None]:
    """Raise the errors of a cloud's own library as OSError, of a kind that is retried if it may pass."""
    try:
        yield
    except ImportError:
        raise
    except Exception as error:
        kinds = " ".join(kind.__name__ for kind in type(error).__mro__)
        reply = getattr(error, "response", None)
        status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) if isinstance(reply, dict) else 0
        passing = _PASSING.search(kinds) or getattr(error, "retryable", False) or status >= 429
        reason = " ".join(str(error).split())[:400]
        raise OSError(errno.EIO if passing else errno.EACCES, f"no credentials: {reason}") from None


def _first_variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _is_set(pattern: re.Pattern[str]) -> bool:
    return any(pattern.fullmatch(name) and value for name, value in os.environ.items())


def _is_true(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "on", "yes", "y")


def _start(options: StorageOptions) -> tuple[Settings, bool]:
    """The settings that mean the same in every cloud, and whether they say who asks."""
    settings = Settings(endpoint=options.get("endpoint"), ca_bundle=options.get("ca_bundle"))
    if options.get("anonymous"):
        settings.be_anonymous()
    elif "credential_provider" in options:
        settings.use(options["credential_provider"])
    return settings, bool(settings.config)


def for_s3(bucket: str, options: StorageOptions) -> Settings:
    settings, is_named = _start(options)
    endpoint = _first_variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    profile: Mapping[str, Any] = {}
    if is_named:
        pass
    elif "access_key_id" in options:
        keys = {name: options.get(name) for name in ("access_key_id", "secret_access_key", "token")}
        settings.use_constant(**keys)
    elif "token" in options:
        raise ValueError("storage_options has token, and S3 needs access_key_id and secret_access_key too")
    elif "profile" not in options and _is_true("AWS_SKIP_SIGNATURE"):
        settings.be_anonymous()
    elif "profile" in options or not (os.environ.get("AWS_ACCESS_KEY_ID") and endpoint):
        profile = _find_aws_identity(settings, options.get("profile"))
    endpoints = [endpoint, profile.get("endpoint_url")]
    settings.endpoint = settings.endpoint or next(
        filter(None, reversed(endpoints) if "profile" in options else endpoints), None
    )
    settings.ca_bundle = settings.ca_bundle or _first_variable("AWS_CA_BUNDLE") or profile.get("ca_bundle")
    if settings.endpoint:
        settings.config |= {"endpoint": settings.endpoint, "aws_endpoint_url_s3": settings.endpoint}
    settings.config |= {name: options[name] for name in _AWS_SETTINGS if name in options}

    # On Amazon, the environment's region says where the user is. The bucket may be elsewhere.
    usual = profile.get("region") if "profile" in options else None
    usual = usual or _first_variable("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region")
    region = options.get("region") or (usual if settings.endpoint else None)
    if region := region or _region_of(bucket, settings) or usual:
        settings.config["region"] = region
    return settings


def _find_aws_identity(settings: Settings, name: str | None) -> Mapping[str, Any]:
    """Use the credentials that the AWS command line would. Gives the settings of their profile."""
    import botocore.session
    from obstore.auth.boto3 import Boto3CredentialProvider

    with library_errors():
        session = botocore.session.Session(profile=name)
        profile: dict[str, Any] = dict(session.get_scoped_config())
        # STS needs a region. The command line knows AWS_REGION, and botocore does not.
        session.set_config_variable(
            "region", os.environ.get("AWS_REGION") or session.get_config_variable("region")
        )
        if is_named := session.profile not in (None, "default") or name is not None:
            for machines_own in ("iam-role", "container-role"):
                session.get_component("credential_provider").remove(machines_own)
        if session.get_credentials():
            settings.use_library(Boto3CredentialProvider(session, ttl=_AWS_KEYS_LAST))
        elif is_named:
            raise LookupError(f"the AWS profile {session.profile} has none, and no other identity is used")
        else:
            settings.be_anonymous(found_nothing=True)
    services = session.full_config.get("services", {}).get(profile.get("services"), {})
    return {**profile, **services.get("s3", {})}


def _region_of(bucket: str, settings: Settings) -> str | None:
    """S3 names a bucket's region in its answer to anyone, even when that answer is a refusal."""
    url = f"{(settings.endpoint or AWS_ENDPOINT).rstrip('/')}/{bucket}"
    try:
        with _http.translated_errors(url):
            response = _http.send(_http.pool_for(url, settings.ca_bundle), "HEAD", url, {}, seconds=5)
            _http.finish(response)
    except OSError:
        return None  # A private network may reach only its own region's endpoint.
    if response.status in (429, 500, 502, 503, 504):
        raise _http.error_for_status(response.status, str(response.status), url)
    return response.headers.get("x-amz-bucket-region")


def for_gcs(options: StorageOptions) -> Settings:
    settings, is_named = _start(options)
    if is_named:
        pass
    elif "token" in options:
        settings.use_constant(token=options["token"])
    elif "service_account" in options or "service_account_key" in options:
        _find_google_identity(settings, options)
    elif _is_true("GOOGLE_SKIP_SIGNATURE"):
        settings.be_anonymous()
    elif not _is_set(_GOOGLE_IDENTITY):
        _find_google_identity(settings, options)
    if settings.config.get("skip_signature"):
        # Without a provider, obstore opens the default credentials, and refuses the kinds that it lacks.
        settings.provider = lambda: {"token": "", "expires_at": None}
    if settings.endpoint:
        settings.config["base_url"] = settings.endpoint
    settings.endpoint = settings.endpoint or _first_variable("GOOGLE_BASE_URL")
    return settings


def _find_google_identity(settings: Settings, options: StorageOptions) -> None:
    """google-auth fetches the tokens with its own client, so the store's headers do not go along."""
    import google.auth
    from google.auth.exceptions import DefaultCredentialsError
    from google.oauth2.service_account import Credentials
    from obstore.auth.google import GoogleCredentialProvider

    with library_errors():
        path = options.get("service_account")
        key = Path(path).read_bytes() if path else options.get("service_account_key")
        if key is not None:
            from_info: Any = Credentials.from_service_account_info  # google-auth gives it no types.
            credentials = from_info(json.loads(key), scopes=_GOOGLE_SCOPES)
        else:
            try:
                credentials, _ = google.auth.default(_GOOGLE_SCOPES)
            except DefaultCredentialsError as error:
                # The same error stands for a file that is absent or damaged.
                if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or "were not found" not in str(error):
                    raise
                return settings.be_anonymous(found_nothing=True)
        settings.use_library(GoogleCredentialProvider(credentials))


def for_azure(host: str | None, options: StorageOptions) -> Settings:
    """`host` is the account's, if the URL names it."""
    settings, is_named = _start(options)
    usual = _first_variable("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT")
    account = host.partition(".")[0] if host else options.get("account_name")
    given: dict[str, Any] = dict(options)
    is_named_in_options = is_named or given.keys() & {"account_key", "sas_token", "token", "client_id"}
    text = options.get("connection_string") or os.environ.get("AZURE_STORAGE_CONNECTION_STRING")
    if text and not is_named_in_options:
        parsed = _parse_connection_string(text)
        if "connection_string" in options or (account or usual) in (None, parsed.get("account_name")):
            given = parsed | given
    account = account or given.get("account_name") or usual
    is_usual = usual in (None, account)  # Otherwise the environment's keys and endpoint are another's.

    if is_named:
        pass
    elif "account_key" in given:
        settings.use_constant(access_key=given["account_key"])
    elif "sas_token" in given:
        settings.use_constant(sas_token=given["sas_token"])
    elif "token" in given:
        settings.use_constant(token=given["token"])
    elif "client_id" in given:
        _find_azure_identity(settings, given)
    elif "connection_string" in given or _is_true("AZURE_SKIP_SIGNATURE"):
        settings.be_anonymous()
    elif is_usual and (key := os.environ.get("AZURE_STORAGE_KEY")):
        settings.use_constant(access_key=key)
    elif "AZURE_CLIENT_CERTIFICATE_PATH" in os.environ or not (
        is_usual if _is_set(_AZURE_SECRET) else _is_set(_AZURE_IDENTITY)
    ):
        _find_azure_identity(settings, {})

    ambient = _first_variable("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT")
    own = f"https://{host.replace('.dfs.', '.blob.', 1) if host else f'{account}.blob.core.windows.net'}"
    settings.endpoint = given.get("endpoint") or (ambient if is_usual else None)
    if not settings.endpoint and (host or ambient):
        settings.endpoint = own
    if not account and not _is_true("AZURE_STORAGE_USE_EMULATOR"):
        raise ValueError(
            "Azure needs the storage account's name: set AZURE_STORAGE_ACCOUNT_NAME, give account_name in "
            "storage_options, or write abfss://container@account.dfs.core.windows.net/path"
        )
    named = {"account_name": account, "endpoint": settings.endpoint}
    settings.config |= {name: value for name, value in named.items() if value}
    return settings


def _parse_connection_string(text: str) -> dict[str, str]:
    """The options that a connection string stands for."""
    fields = {
        name.strip().lower(): value.strip() for name, _, value in (f.partition("=") for f in text.split(";"))
    }
    account, endpoint = fields.get("accountname"), fields.get("blobendpoint")
    if not (account or endpoint):
        raise ValueError("an Azure connection string needs AccountName or BlobEndpoint")
    protocol, suffix = fields.get("defaultendpointsprotocol"), fields.get("endpointsuffix")
    endpoint = endpoint or f"{protocol or 'https'}://{account}.blob.{suffix or 'core.windows.net'}"
    options = {
        "account_name": account or endpoint.partition("://")[2].partition(".")[0],
        "endpoint": endpoint.rstrip("/"),
        "account_key": fields.get("accountkey"),
        "sas_token": fields.get("sharedaccesssignature"),
    }
    return {name: value for name, value in options.items() if value}


def _find_azure_identity(settings: Settings, given: Mapping[str, Any]) -> None:
    from azure import identity
    from azure.core.exceptions import ClientAuthenticationError
    from obstore.auth.azure import AzureCredentialProvider

    client: Any = given.get("client_id") or os.environ.get("AZURE_CLIENT_ID")
    credential: Any
    with library_errors():
        if "client_secret" in given:
            credential = identity.ClientSecretCredential(given["tenant_id"], client, given["client_secret"])
        elif client and "AZURE_FEDERATED_TOKEN_FILE" in os.environ:
            credential = identity.WorkloadIdentityCredential(
                client_id=client, tenant_id=given.get("tenant_id")
            )
        elif client and not given and _first_variable("AZURE_CLIENT_SECRET", "AZURE_CLIENT_CERTIFICATE_PATH"):
            credential = identity.EnvironmentCredential()
        elif client:
            credential = identity.ManagedIdentityCredential(client_id=client)
        else:
            credential = identity.DefaultAzureCredential()
        provider = AzureCredentialProvider(credential)
        if not client:
            try:
                provider()
            except ClientAuthenticationError:
                return settings.be_anonymous(found_nothing=True)
        settings.use_library(provider)
