"""deltalake has its own clients. These are the settings that make them go where ours go, as the same user."""

from __future__ import annotations

import os
import re
from typing import Any

from streamrec._errors import SinkError
from streamrec.storage._cloud import store_for
from streamrec.storage._urls import as_url, display

_PREFIXES = {"s3": "aws_", "gs": "google_", "az": "azure_storage_", "abfss": "azure_storage_"}
_NOT_PASSED = ("bucket", "container_name")
_CREDENTIALS = {
    "aws_": {
        "access_key_id": "access_key_id",
        "secret_access_key": "secret_access_key",
        "token": "session_token",
    },
    "azure_storage_": {"access_key": "account_key", "sas_token": "sas_key", "token": "token"},
}
# deltalake prefers these variables to each kind of Azure credential that it is given.
_OUTRANKED_BY = {
    "account_key": "AZURE_STORAGE_TOKEN",
    "sas_key": "AZURE_(STORAGE_)?(TOKEN|(ACCOUNT|ACCESS|MASTER)_KEY|CLIENT_SECRET|FEDERATED_TOKEN_FILE)",
}


def delta_storage_options(location: str) -> dict[str, str]:
    """They hold the credentials of the moment, so ask again before each use."""
    url = as_url(location)
    store: Any = store_for(url)[0]
    prefix = _PREFIXES[url.partition("://")[0]]
    config = {name.removeprefix(prefix): str(value) for name, value in store.config.items()}
    is_anonymous = config.pop("skip_signature", "").lower() == "true"
    if prefix == "google_":  # There deltalake takes no token, and finds the default credentials by itself.
        if url.options.keys() & {"token", "credential_provider"}:
            reason = (
                "deltalake takes no token for Google Cloud Storage: give service_account in storage_options"
            )
            raise SinkError(reason, path=display(url))
        if named := url.options.keys() & {"service_account", "service_account_key"}:
            config = {name: value for name, value in config.items() if name == "base_url"}
            config |= {name: url.options[name] for name in named}
    elif store.credential_provider and not is_anonymous:
        names, credential = _CREDENTIALS[prefix], store.credential_provider()
        config = {name: value for name, value in config.items() if name not in {*names, *names.values()}}
        config |= {names[name]: credential[name] for name in names if credential.get(name)}
        if prefix == "aws_" and os.environ.keys() & {"AWS_SESSION_TOKEN", "AWS_TOKEN"}:
            config.setdefault("session_token", "")  # Or deltalake sends that one along with these keys.
        for kind in config.keys() & _OUTRANKED_BY.keys():
            if rival := next((name for name in os.environ if re.fullmatch(_OUTRANKED_BY[kind], name)), None):
                reason = (
                    f"deltalake would use {rival} in place of this table's credentials: unset it, and give"
                    " whatever needs it storage_options"
                )
                raise SinkError(reason, path=display(url))
    if prefix == "aws_":
        config.setdefault("region", "us-east-1")  # Or deltalake asks the machine's metadata service.
        if "endpoint" in config:
            config["endpoint_url"] = config.pop("endpoint")
    options = {prefix + name: value for name, value in config.items() if name not in _NOT_PASSED}
    if is_anonymous:
        options[f"{prefix.partition('_')[0]}_skip_signature"] = "true"
    if str(store.client_options.get("allow_http")).lower() == "true":
        options["allow_http"] = options[f"{prefix.partition('_')[0]}_allow_http"] = "true"
    return options
