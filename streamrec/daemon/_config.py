"""The config file: its server settings, and the checks across pipelines. docs/daemon.md explains each key."""

from __future__ import annotations

import math
import os
import re
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from streamrec.daemon._job import Job, read_job
from streamrec.daemon._table import Table
from streamrec.daemon._variables import expand, hide
from streamrec.storage._urls import display, is_url

CONFIG_VERSION = 1
MAX_CONFIG_SIZE = 1 << 20

_DEFAULT_ADDRESS = ("127.0.0.1", 9478)
_DEFAULT_SHUTDOWN_SECONDS = 9.0


class ConfigError(ValueError):
    def __init__(self, problems: list[str]) -> None:
        self.problems = list(map(hide, problems))
        super().__init__("; ".join(self.problems))


@dataclass(frozen=True)
class Config:
    path: Path
    address: tuple[str, int]
    log_format: str
    log_level: str
    shutdown_timeout: float
    jobs: list[Job]


def load_config(path: Path) -> Config:
    """Raises ConfigError with every problem found. Relative paths and modules start at the file's folder."""
    problems: list[str] = []
    top = Table(expand(_parse(path), "", problems), "", problems)
    if problems:  # What a missing variable leaves behind would only cause more.
        raise ConfigError(problems)
    version = top.take("version", int)
    if version not in (None, CONFIG_VERSION):
        raise ConfigError([f"version: this streamrec reads version {CONFIG_VERSION}, not {version}"])
    folder = str(path.absolute().parent)
    if folder not in sys.path:
        sys.path.append(folder)  # Last, so that a stray file there cannot stand in for a real module.

    server = Table(top.take("server", dict) or {}, "server", problems)
    config = Config(
        path=path.absolute(),
        address=server.take("listen", str, convert=parse_address) or _DEFAULT_ADDRESS,
        log_format=server.choose("log_format", "plain", "json"),
        log_level=server.choose("log_level", "info", "debug", "warning", "error"),
        shutdown_timeout=server.take("shutdown_timeout", float, convert=_seconds)
        or _DEFAULT_SHUTDOWN_SECONDS,
        jobs=_jobs(top, folder),
    )
    server.finish()
    top.finish()
    if problems:
        raise ConfigError(problems)
    return config


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_SIZE + 1)
        if len(data) > MAX_CONFIG_SIZE:
            raise ConfigError([f"a config file is at most {MAX_CONFIG_SIZE:,} bytes"])
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise ConfigError([error.strerror or str(error)]) from None
    except UnicodeDecodeError as error:
        raise ConfigError([f"not UTF-8 at byte {error.start}: save the file as UTF-8"]) from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError([f"not valid TOML: {error}"]) from None


def _jobs(top: Table, folder: str) -> list[Job]:
    pipelines = Table(top.take("pipelines", dict) or {}, "pipelines", top.problems)
    if not pipelines.values:
        pipelines.complain("", "there is none: add a table such as [pipelines.clicks]")
    jobs = []
    writers: dict[object, str] = {}
    for name in pipelines.values:
        if not re.fullmatch(r"[\w.-]{1,64}", name):
            pipelines.complain(name, "a name is 1 to 64 letters, digits, dots, hyphens or underscores")
        values = pipelines.take(name, dict)
        if values is None:
            continue
        job = read_job(name, Table(values, f"pipelines.{name}", top.problems), folder)
        jobs.append(job)
        if job.output:
            output = display(job.output).rstrip("/") if is_url(job.output) else os.path.normpath(job.output)
            # The shards and the named writers of a Delta table each have their own log.
            is_table = values.get("format") == "delta"
            log = (output, str(values.get("writer")), job.options.get("shard")) if is_table else output
            if writers.setdefault(log, name) != name:
                pipelines.complain(name, f"the pipeline {writers[log]} also writes to {output}")
    return jobs


def parse_address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):([0-9]{1,5})", text)
    if match is None or int(match[3]) > 65535:
        raise ValueError(f"must be HOST:PORT, such as 127.0.0.1:9478 or [::1]:9478, not {text!r}")
    return match[1] or match[2], int(match[3])


def _seconds(value: float) -> float:
    if not (math.isfinite(value) and 1 <= value <= 3600):
        raise ValueError(f"must be from 1 to 3600 seconds, not {value}")
    return value
