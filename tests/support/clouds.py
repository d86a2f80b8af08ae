"""Keeps every cloud client away from real services, and from the credentials of whoever runs the tests.

`conftest.py` applies `OFFLINE` to the whole run, so the processes that tests start inherit it. Each endpoint
is a closed port on loopback, and so is the proxy of any other https request.
"""

import os

CLOUD_VARIABLES = (
    "AWS_", "BOTO_", "GOOGLE_", "GCE_", "CLOUDSDK_", "NO_GCE_", "SERVICE_ACCOUNT", "AZURE_", "MSI_",
    "IDENTITY_", "IMDS_",
)  # fmt: skip
CLOSED = "http://127.0.0.1:1"
_NOWHERE = "/nonexistent/streamrec-tests"

OFFLINE = {
    "https_proxy": CLOSED,
    "HTTPS_PROXY": CLOSED,
    "no_proxy": "127.0.0.1,localhost",
    "NO_PROXY": "127.0.0.1,localhost",
    "AWS_ENDPOINT_URL": CLOSED,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT": CLOSED,
    "AWS_METADATA_ENDPOINT": CLOSED,
    "AWS_CONFIG_FILE": _NOWHERE,
    "AWS_SHARED_CREDENTIALS_FILE": _NOWHERE,
    "BOTO_CONFIG": _NOWHERE,
    "GOOGLE_BASE_URL": CLOSED,
    "CLOUDSDK_CONFIG": _NOWHERE,
    "NO_GCE_CHECK": "true",
    "GCE_METADATA_HOST": CLOSED.removeprefix("http://"),
    "GCE_METADATA_IP": CLOSED.removeprefix("http://"),
    "AZURE_STORAGE_ENDPOINT": CLOSED,
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
    "AZURE_AUTHORITY_HOST": CLOSED.replace("http", "https"),
    "AZURE_POD_IDENTITY_AUTHORITY_HOST": CLOSED,
    "IDENTITY_ENDPOINT": CLOSED,
}


def set_cloud_variables(monkeypatch, variables):
    """Make `variables` the only cloud settings, apart from those that keep clients offline."""
    for name in list(os.environ):
        if name.startswith(CLOUD_VARIABLES):
            monkeypatch.delenv(name)
    for name, value in (OFFLINE | variables).items():
        monkeypatch.setenv(name, value)
