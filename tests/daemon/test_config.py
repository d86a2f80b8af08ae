import sys

import pytest
from typer.testing import CliRunner

from streamrec.cli._main import app
from streamrec.daemon._config import load_config

PIPELINE = '[pipelines.a]\nsource = "in"\n'
GOOD = PIPELINE + 'to = "out"\n'


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(content):
        (tmp_path / "c.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return CliRunner().invoke(app, ["serve", "--check", str(tmp_path / "c.toml")])

    return run


@pytest.mark.parametrize("text", [GOOD, "\ufeff" + GOOD.replace("\n", "\r\n")])
def test_a_good_config_passes_and_nothing_is_written(check, tmp_path, text):
    result = check(text)
    assert (result.exit_code, result.stdout.split(": ")[1]) == (0, "1 pipeline (a)\n")
    assert [path.name for path in tmp_path.iterdir()] == ["c.toml"]


def test_values_reach_ingest_and_paths_start_at_the_file(check, tmp_path):
    check(GOOD + 'memory_limit = "1.5MiB"\nshard = [1, 2]\ncommit_interval = 2\nstart_from = "/old"\n')
    config = load_config(tmp_path / "c.toml")
    [job] = config.jobs
    assert (config.address[0], job.source, job.output) == ("127.0.0.1", [f"{tmp_path}/in"], f"{tmp_path}/out")
    assert job.options == {
        "memory_limit": 3 << 19, "shard": (1, 2), "commit_interval": 2, "start_from": "/old",
        "on_error": "dead_letter",
    }  # fmt: skip


def test_variables_give_text_numbers_and_defaults(check, tmp_path, monkeypatch):
    for name, value in {
        "DEST": "/data/${X}",
        "SIZE": "64",
        "INDEX": "1",
        "FLAG": "true",
        "EMPTY": "",
    }.items():
        monkeypatch.setenv(name, value)
    text = """
        to = "${DEST}/$${literal}"
        batch_size = "${SIZE}"
        shard = "${INDEX}/4"
        provenance = "${FLAG}"
        commit_interval = "${EMPTY:-2.5}"
        features.word = {spec = "Fixed", dtype = "string", default = "${WORD}"}
    """
    assert check('[server]\nlog_level = "INFO"\n' + PIPELINE + text).exit_code == 0
    config = load_config(tmp_path / "c.toml")
    [job] = config.jobs
    assert (config.log_level, job.output) == ("info", "/data/${X}/${literal}")
    assert [job.options[key] for key in ("batch_size", "shard", "provenance", "commit_interval")] == [
        64, (1, 4), True, 2.5
    ]  # fmt: skip
    assert "the variable EMPTY is empty" in check(PIPELINE + 'to = "${EMPTY}/out"').stderr


def test_a_problem_names_the_variable_and_not_its_value(check, monkeypatch):
    monkeypatch.setenv("MISPLACED", "S3cret\\Value")
    result = check(GOOD + 'format = "${MISPLACED}"\non_error = "${MISPLACED}"')
    assert result.stderr.count("${MISPLACED}") == 2 and "3cret" not in result.stderr


def test_a_decorated_async_function_is_a_sink(check, tmp_path):
    code = "import asyncio, functools\nsink = functools.wraps(asyncio.sleep)(lambda batch: asyncio.sleep(0))"
    (tmp_path / "decorated_sink.py").write_text(code)
    result = check(PIPELINE + 'sink = "decorated_sink:sink"\nstate = "state"')
    assert result.exit_code == 0, result.stderr


def test_every_problem_is_listed_at_once(check):
    result = check("colour = 1\n[server]\nlisten = 80\n" + GOOD + "comit_interval = 1\n")
    assert result.exit_code == 2
    assert sorted(line.split("c.toml: ")[1] for line in result.stderr.splitlines()) == [
        "colour: unknown key",
        "pipelines.a.comit_interval: unknown key; did you mean commit_interval?",
        "server.listen: must be a string, not an integer",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "pipelines: there is none"),
        ("a = ", "not valid TOML"),
        (GOOD.encode("utf-16"), "save the file as UTF-8"),
        pytest.param("#" * 2**21, "at most 1,048,576 bytes", id="huge"),
        ("version = 2\n" + GOOD, "reads version 1, not 2"),
        ('[[pipelines]]\nsource = "in"', "pipelines: must be a table, not a list"),
        ('[pipelines."a\\u001b"]', "pipelines.a\\x1b: a name is"),
        ('[pipelines.a]\nto = "out"', "a.source: is missing"),
        ('[pipelines.a]\nsource = "ftp://host/a"', "ftp:// is not supported"),
        ('[pipelines.a]\nsource = ["-"]', "a.source: must be a path"),
        ('[server]\nlisten = "host:99999"\n' + GOOD, "must be HOST:PORT"),
        ("[server]\nshutdown_timeout = nan\n" + GOOD, "from 1 to 3600"),
        (PIPELINE, 'give to = "DEST"'),
        (PIPELINE + 'to = "ftp://host/a"', "a.to: ftp:// is not supported"),
        (PIPELINE + 'to = "in/out"', "its source would list its output"),
        (GOOD + GOOD.replace(".a", ".b").replace("out", "./out/"), "the pipeline a also writes to"),
        (GOOD + 'after_commit = "move"\nmove_to = "in/done"', "would list the files in move_to"),
        (GOOD + 'format = "csv"', "must be one of safetensors, parquet, tfrecord"),
        (GOOD + 'format = "parquet"\nto_compression = "rar"', "not 'rar'"),
        (GOOD + "batch_size = 0", "batch_size must be at least 1"),
        (GOOD + "batch_size = true", "must be an integer, not true or false"),
        (GOOD + "commit_interval = -1", "positive number of seconds"),
        (GOOD + 'part_size = "lots"', "is not a size"),
        (GOOD + "include = [1]", "include must be a glob pattern"),
        (GOOD + 'state = "s"', "a.state: goes only with the key sink"),
        (GOOD + 'schema = "none.json"', "none.json"),
        (GOOD + 'features.x = {spec = "Fixed", dtpye = "int64"}', "unknown key 'dtpye'"),
        (GOOD + 'decoder = "math:pi"', "a.decoder: "),
        (GOOD + 'transform = "math.floor"', "must be written module:name"),
        (GOOD + 'transform = "no_such_module:f"', "ModuleNotFoundError"),
        (GOOD + 'transform = "asyncio:sleep"', "must be a plain function"),
        (GOOD + 'sink = "asyncio:sleep"', "give only one of to and sink"),
        (PIPELINE + 'sink = "asyncio:sleep"', "a.state: is missing"),
        (PIPELINE + 'to = "${STREAMREC_UNSET}"', "a.to: the variable STREAMREC_UNSET is not set"),
        (PIPELINE + 'to = "${DEST"', "a.to: write a variable as ${NAME}"),
        (GOOD + "max_error_rate = 5", "from 0 to 1"),
        (PIPELINE + 'sink = "asyncio:sleep"\non_error = "dead_letter"', "dead letters need a folder"),
        (PIPELINE + 'sink = "math:pi"', "must name a Sink"),
        (PIPELINE + 'sink = "streamrec.sinks:Safetensors"', "missing a required argument: 'dest'"),
    ],
)
def test_a_wrong_config_is_told_what_and_where(check, text, message):
    result = check(text)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    ("cleaner", "other", "is_refused"),
    [
        ('source = "in"', 'source = "in"', True),
        ('source = "in"', 'source = "in/sub"\npaused = true', True),
        ('source = "in/clicks"', 'source = "in/**/*.tfrecord*"', True),
        ('source = "in/day=*/[ab]-*.gz"', 'source = "in"', True),
        ('source = "in"\ninclude = "*.rec"', 'source = ["more", "in"]', True),
        ('source = "in"\nshard = "0/2"', 'source = "in"', True),
        ('source = "in"\nshard = "0/2"', 'source = "in"\nshard = "1/2"', False),
        ('source = "in"\nretain = 3600', 'source = "in"', False),
        ('source = "in/a-*"', 'source = "in/b-*"', False),
        ('source = "in"', 'source = "inbox"', False),
    ],
)
def test_clean_up_must_not_take_another_pipelines_files(check, cleaner, other, is_refused):
    result = check(
        f'[pipelines.a]\n{cleaner}\nto = "a"\nafter_commit = "delete"\n[pipelines.b]\n{other}\nto = "b"'
    )
    assert result.exit_code == 2 * is_refused
    assert ("files that the pipeline b has not read" in result.stderr) == is_refused
