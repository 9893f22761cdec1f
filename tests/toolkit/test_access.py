"""Who can reach a server that `serve` starts, and what becomes of its key."""

import os

import pytest

from tests.toolkit.commands import FLASH, dry_run, parse, refusal
from tests.toolkit.test_docker import _plain_environment, container  # noqa: F401
from vllm_dsv4_rocm import cli
from vllm_dsv4_rocm.toolkit.recipes import access, machine, secrets

pytestmark = pytest.mark.usefixtures("hub")

SERVE = (FLASH, "--arch", "gfx950")


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")


@pytest.mark.parametrize(
    ("key", "flags", "host", "is_guarded"),
    [
        ("", "", "127.0.0.1", False),
        ("", "--host 0.0.0.0", "0.0.0.0", False),
        ("sesame\r\n", "", None, True),
        ("", "--api-key sesame --middleware a.b", None, True),
        ("sesame", "--host 127.0.0.2", "127.0.0.2", True),
    ],
)
def test_it_is_open_only_with_a_key_or_a_host(key, flags, host, is_guarded, capsys, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", key)
    args = parse(dry_run(capsys, *SERVE, *flags.split()))
    assert (args.host, access.GUARD in args.middleware) == (host, is_guarded)
    assert ("a.b" in args.middleware) == ("a.b" in flags)


@pytest.mark.parametrize(("flags", "is_told"), [([], True), (["--host", "127.0.0.2"], False)])
def test_a_local_server_says_how_to_open_it(flags, is_told, capsys, monkeypatch):
    monkeypatch.setattr(os, "execve", lambda program, argv, env: None)
    monkeypatch.setattr(machine, "present", lambda: machine.of_cards("mi325x", 8))
    cli.main(["serve", FLASH, *flags])
    assert (
        "--host 0.0.0.0 to serve anyone" in " ".join(capsys.readouterr().err.split())
    ) == is_told


def test_a_container_is_open_only_with_a_key_or_a_host(container, monkeypatch):  # noqa: F811
    assert container(FLASH, "--recipe", "prefill").words[-2:] == ["--host", "127.0.0.1"]
    assert "127.0.0.1:8000:8000" in container(FLASH).options
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    made = container(FLASH)
    assert "8000:8000" in made.options and made.words[-1] == access.GUARD


@pytest.mark.parametrize(
    ("key", "flags", "cause"),
    [
        (" ", [], "VLLM_API_KEY is blank"),
        ("ses\name", [], "a line break"),
        ("sesame\u200b", [], "outside ASCII"),
        ("sesame", ["--api-key", ""], "--api-key is blank"),
        ("", ["--host", ""], "--host is blank"),
        ("sesame", ["--grpc"], "without the key"),
    ],
)
def test_what_would_guard_nothing_is_refused(key, flags, cause, capsys, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", key)
    line = refusal(capsys, "serve", *SERVE, "--dry-run", *flags)
    assert cause in line and "ses" not in line


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("api-key:", "has no value"),
        ("api-key: #Xk29", "if it starts with #"),
        ("api-key: null", "has no value"),
        ("api-key: []", "empty list"),
        ("api-key: ''", "is blank"),
        ("api-key: 01234567", "base 8"),
        ("api_key: [first, 1_000]", "YAML int"),
        ("api-key: 12:34", "base 8 or 60"),
        ("api-key: no", "YAML bool"),
        ("api-key: {Xk29}", "YAML map"),
        ("served-model-name: 4.10", "YAML float"),
        ("api-key: first\napi_key: Xk29", "line 2: 'api_key' is given twice"),
        ("enable-prefix-cashing: false", "would have no effect"),
        ("no-enable-prefix-caching: false", "Write enable-prefix-caching: true"),
    ],
)
def test_a_config_line_that_vllm_would_misread_is_refused(text, cause, capsys, tmp_path):
    (file := tmp_path / "a.yaml").write_text(text + "\n")
    line = refusal(capsys, "serve", *SERVE, "--dry-run", "--config", file)
    assert cause in line and "Xk29" not in line and "234567" not in line


@pytest.mark.parametrize(
    ("text", "flags", "name", "value"),
    [
        ("enable-prefix-caching: false", "", "enable_prefix_caching", False),
        ("enable_prefix_caching: off", "", "enable_prefix_caching", False),
        ("enable-prefix-caching: false", "--enable-prefix-caching", "enable_prefix_caching", True),
        ("api-key: '01234567'", "", "api_key", ["01234567"]),
        ("api-key: 1234567", "", "api_key", ["1234567"]),
        ("gpu-memory-utilization: 0.90", "", "gpu_memory_utilization", 0.9),
        ("quantization: null", "", "quantization", None),
    ],
)
def test_the_others_are_served_as_meant(text, flags, name, value, capsys, tmp_path):
    (file := tmp_path / "a.yaml").write_text(text + "\n")
    args = parse(dry_run(capsys, *SERVE, *flags.split(), "--config", file))
    assert getattr(args, name) == value


def test_credentials_among_free_form_options_stay_out_of_logs():
    words = ["--model-loader-extra-config", '{"s3_secret_access_key": "ses\\"ame", "threads": "4"}']
    words += ["--kv-transfer-config.kv_connector_extra_config.password", "sesame"]
    kept = ["--speculative-config", '{"num_speculative_tokens":"6"}']
    safe = secrets.redacted(words + kept)
    assert "ame" not in " ".join(safe) and '"threads": "4"' in safe[1] and safe[-2:] == kept
