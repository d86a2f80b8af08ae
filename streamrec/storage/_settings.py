"""The settings that travel with a location: its `storage_options`, and the cache that it is read through."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, Self

_ANY_BUCKET = ("anonymous", "ca_bundle", "credential_provider", "endpoint", "token")
_AZURE = (
    *_ANY_BUCKET, "account_name", "account_key", "sas_token", "connection_string", "tenant_id", "client_id",
    "client_secret",
)  # fmt: skip
_WEB = ("anonymous", "ca_bundle", "headers", "token")
_NAMES_BY_SCHEME = {
    "s3": (
        *_ANY_BUCKET, "region", "profile", "access_key_id", "secret_access_key", "request_payer",
        "virtual_hosted_style_request", "server_side_encryption", "sse_kms_key_id", "sse_customer_key_base64",
    ),
    "gs": (*_ANY_BUCKET, "service_account", "service_account_key"),
    "az": _AZURE, "abfss": _AZURE, "http": _WEB, "https": _WEB,
}  # fmt: skip
_NAMES = sorted({name for names in _NAMES_BY_SCHEME.values() for name in names})
_FLAGS = ("anonymous", "request_payer", "virtual_hosted_style_request")

# The spellings of fsspec, boto3 and object_store, which people have at hand from pandas and Polars.
_CLOUD_PREFIX = re.compile(r"^(aws|google|azure_storage|azure)_")
_SYNONYMS = {
    "anon": "anonymous", "skip_signature": "anonymous", "endpoint_url": "endpoint", "base_url": "endpoint",
    "key": "access_key_id", "secret": "secret_access_key", "session_token": "token", "bearer_token": "token",
    "region_name": "region", "profile_name": "profile", "sas_key": "sas_token",
    "requester_pays": "request_payer",
}  # fmt: skip

# Each of these says who is asking, so one set of options may hold only one.
_IDENTITIES = (
    "anonymous", "credential_provider", "profile", "access_key_id", "service_account", "service_account_key",
    "account_key", "sas_token", "connection_string", "client_id",
)  # fmt: skip
_NEEDS = {
    "access_key_id": "secret_access_key", "secret_access_key": "access_key_id", "client_secret": "tenant_id",
    "tenant_id": "client_id",
}  # fmt: skip

DEFAULT_CACHE_SIZE = 10 << 30


class Cache(NamedTuple):
    """`cache_dir`, as an absolute path, and `cache_size`."""

    folder: str
    size: int


class StorageOptions(Mapping[str, Any]):
    """Checked, immutable options, whose values are in no repr and no ordinary pickle.

    `multiprocessing` does carry them to the processes that it starts, such as a DataLoader's workers, and
    `portable` gives a copy for other such transports. Options that lost their values in a pickle are not
    empty: using them is an error, since going on would act as whoever the environment names.
    """

    def __init__(self, values: Mapping[str, Any] | None, portable: bool = False) -> None:
        self._values = values
        self._portable = portable

    @classmethod
    def of(cls, given: Mapping[str, Any] | None) -> StorageOptions:
        """Check what a user gave. No error quotes a value."""
        if isinstance(given, StorageOptions):
            return given
        if given is None:
            return NO_OPTIONS
        if not isinstance(given, Mapping):
            raise TypeError(f"storage_options must be a mapping, not {type(given).__name__}")
        values = dict(_checked(name, value) for name, value in given.items() if value is not None)
        if len(named := [name for name in _IDENTITIES if values.get(name)]) > 1:
            raise ValueError(f"storage_options names two identities, {named[0]} and {named[1]}: give one")
        for name, other in _NEEDS.items():
            if name in values and other not in values:
                raise ValueError(f"storage_options has {name} and needs {other} too")
        return cls(values)

    @property
    def _known(self) -> Mapping[str, Any]:
        if self._values is None:
            raise ValueError(
                "this object was pickled, and pickles leave storage_options out because they hold secrets: "
                "make it again in this process, or name the credentials in the environment"
            )
        return self._values

    def __getitem__(self, name: str) -> Any:
        return self._known[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._known)

    def __len__(self) -> int:
        return len(self._known)

    def __bool__(self) -> bool:
        return self._values != {}

    def __eq__(self, other: object) -> bool:
        return self._values == (other._values if isinstance(other, StorageOptions) else other)

    def __hash__(self) -> int:
        return hash(frozenset(self._values or ()))

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{name!r}: ..." for name in self._values or ()) + "}"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __copy__(self) -> Self:
        return self

    def __reduce__(self) -> tuple[Callable[..., StorageOptions], tuple[Any, ...]]:
        return _whole(self) if self._portable or not self else (StorageOptions, (None,))

    def check_fits(self, scheme: str) -> None:
        """Ignoring another cloud's keys would leave the request to the environment's identity."""
        for name in self:
            if name not in _NAMES_BY_SCHEME[scheme]:
                raise ValueError(f"storage_options has {name}, which is not for {scheme}:// URLs")

    def portable(self) -> StorageOptions:
        """A copy that keeps its values in any pickle, for sending to the workers of a cluster."""
        return StorageOptions(self._values, portable=True)

    def hidden_in(self, text: str) -> str:
        """`text`, which comes from a library or a server, with each value replaced by its option's name."""
        values = {**self._known, **self._known.get("headers", {})}
        texts = [(name, value) for name, value in values.items() if isinstance(value, str)]
        for name, value in sorted(texts, key=lambda item: -len(item[1])):
            text = re.sub(rf"(?<![^\W_]){re.escape(value)}(?![^\W_])", f"<{name}>", text)
        return text


def _whole(options: StorageOptions) -> tuple[Callable[..., StorageOptions], tuple[Any, ...]]:
    return StorageOptions, (options._values, options._portable)


ForkingPickler.register(StorageOptions, _whole)

NO_OPTIONS = StorageOptions({})


def _checked(given: object, value: Any) -> tuple[str, Any]:
    name = _CLOUD_PREFIX.sub("", str(given).lower().replace("-", "_"))
    name = _SYNONYMS.get(name, name)
    if name not in _NAMES:
        near = difflib.get_close_matches(name, _NAMES, 1)
        hint = f"did you mean {near[0]!r}?" if near else f"it takes {', '.join(_NAMES)}"
        raise ValueError(f"storage_options has no {given!r}: {hint}")
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    if name in _FLAGS:
        # The command line and the environment have only text.
        value = {"true": True, "false": False}.get(value.lower()) if isinstance(value, str) else value
        fits, wanted = isinstance(value, bool), "true or false"
    elif name == "credential_provider":
        fits, wanted = callable(value), "a function that gives credentials, as obstore takes it"
    elif name == "headers":
        fits = isinstance(value, Mapping) and all(isinstance(x, str) and x for x in (*value, *value.values()))
        value, wanted = dict(value) if fits else value, "a mapping of names to text"
    else:
        # An unset shell variable gives empty text, which must not turn into the environment's identity.
        fits, wanted = isinstance(value, str) and bool(value), "text that is not empty"
    if not fits:
        raise TypeError(f"storage_options[{given!r}] must be {wanted}")
    return name, os.path.expanduser(value) if name in ("ca_bundle", "service_account") else value
