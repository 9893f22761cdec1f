"""`serve --docker` gives the container all that the bare command has."""

import csv
import itertools
import json
import os
from pathlib import Path

import pytest

from tests.toolkit.commands import FLASH, dry_run, folder_with, run
from vllm_dsv4_rocm.checkpoint import released
from vllm_dsv4_rocm.toolkit.recipes import docker
from vllm_dsv4_rocm.toolkit.recipes.deploy import IMAGE

pytestmark = pytest.mark.usefixtures("hub")


class Container:
    """What Docker makes of a command."""

    def __init__(self, argv):
        assert argv[:2] == ["docker", "run"]
        self.options, self.words = argv[2 : argv.index(IMAGE)], argv[argv.index(IMAGE) + 1 :]
        self.env, self.mounts, self.workdir = {}, {}, "/opt"
        for option, value in itertools.pairwise(self.options):
            if option == "-e":
                name, equals, text = value.partition("=")
                self.env[name] = text if equals else os.environ[name]
            elif option == "--workdir":
                self.workdir = value
            elif option == "-v":
                self._mount(*value.split(":"), writable=True)
            elif option == "--mount":
                fields = dict(each.partition("=")[::2] for each in next(csv.reader([value])))
                self._mount(fields["src"], fields["dst"], "readonly" not in fields)

    def _mount(self, source, target, writable):
        assert Path(target) not in self.mounts
        self.mounts[Path(target)] = (Path(source), writable)

    def on_host(self, path):
        """The file that the container sees at `path`, and whether it may write there."""
        path = Path(os.path.normpath(Path(self.workdir, path)))
        target = max(filter(path.is_relative_to, self.mounts), key=lambda each: len(each.parts))
        source, writable = self.mounts[target]
        found = source / path.relative_to(target)
        return (
            self.on_host(path.parent / found.readlink())
            if found.is_symlink()
            else (found, writable)
        )


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    """This machine's own libraries, proxies and mirrors would change the command."""
    for name, value in list(os.environ.items()):
        if name in docker.HOST_ONLY or "://" in value:
            monkeypatch.delenv(name)


@pytest.fixture
def container(capsys):
    return lambda *words: Container(dry_run(capsys, *words, "--arch", "gfx950", "--docker")["argv"])


def test_it_gets_the_same_command(container, tmp_path, capsys):
    model = folder_with(released.config("flash"), tmp_path / """it's, "a" $(b): model""")
    bare, made = dry_run(capsys, model, "--arch", "gfx950"), container(model)
    assert made.words == bare["argv"][2:-2] and bare["env"].items() <= made.env.items()
    assert made.on_host(f"{model}/config.json") == (Path(model, "config.json"), False)


def test_variables_reach_it_by_name_and_never_by_value(container, monkeypatch):
    names = [
        *("VLLM_API_KEY", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "S3_SECRET_ACCESS_KEY"),
        *("AWS_SECRET_ACCESS_KEY", "HIP_VISIBLE_DEVICES", "NCCL_SOCKET_IFNAME", "https_proxy"),
        *("UCX_NET_DEVICES", "VLLM_NIXL_SIDE_CHANNEL_HOST", "PYTHONHASHSEED"),
    ]
    for name in (*names, "SSH_AUTH_SOCK"):
        monkeypatch.setenv(name, "sesame")
    made = container(FLASH)
    assert {name for name, value in made.env.items() if value == "sesame"} == set(names)
    assert "sesame" not in " ".join(made.options)


def test_caches_outlive_it(container, tmp_path, monkeypatch):
    for name in ("HF_HOME", "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    made = container(FLASH)
    for cache in (".cache/huggingface", ".cache/vllm", ".triton/cache"):
        assert made.on_host(f"/root/{cache}") == (tmp_path / cache, True)
    for name in ("HF_HOME", "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
        made = container(FLASH)
        assert made.on_host(made.env[name]) == (tmp_path / name, True)


def test_a_hub_snapshot_keeps_its_blobs(container, tmp_path):
    blob = Path(folder_with(released.config("flash"), tmp_path / "blobs"), "config.json")
    (snapshot := tmp_path / "snapshots/abc").mkdir(parents=True)
    (snapshot / "config.json").symlink_to("../../blobs/config.json")
    made = container(snapshot)
    assert made.on_host(f"{made.words[0]}/config.json") == (blob, False)


def test_files_that_flags_and_variables_name_are_there(container, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder_with(released.config("flash"), tmp_path / "model")
    draft = folder_with(released.config("flash", draft="dspark"), tmp_path / "draft")
    speculation = {"method": "dspark", "num_speculative_tokens": 5, "model": draft}
    settings = {"port": 8123, "chat-template": "chat.jinja", "speculative-config": speculation}
    Path("a.yaml").write_text(json.dumps(settings))
    for name in ("chat.jinja", "topology.xml"):
        Path(name).write_text("{}")
    monkeypatch.setenv("NCCL_TOPO_FILE", str(tmp_path / "topology.xml"))
    made = container("model", "--config", "a.yaml")
    config = made.words[made.words.index("--config") + 1]
    for path in (made.words[0], config, "chat.jinja", draft, made.env["NCCL_TOPO_FILE"]):
        assert made.on_host(path) == (tmp_path / path, False)
    assert "--served-model-name=model" in made.words and "127.0.0.1:8123:8123" in made.options


def test_paths_inside_json_and_lists_are_there(container, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("store", "logs", "certs", "auto", "sesame"):
        Path(name).mkdir()
    for name in ("a.csv", "b.csv"):
        Path(name).touch()
    store = {"shared_storage_path": str(tmp_path / "store"), "password": str(tmp_path / "sesame")}
    transfer = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
    monkeypatch.setenv("AITER_CONFIG_FMOE", f"{tmp_path}/a.csv:{tmp_path}/b.csv")
    monkeypatch.setenv("NCCL_DEBUG_FILE", f"{tmp_path}/logs/rccl.%p")
    monkeypatch.setenv("S3_CERT_DIR", str(tmp_path / "certs"))
    made = container(
        FLASH,
        *("--profiler-config", '{"profiler": "torch", "torch_profiler_dir": "traces"}'),
        *("--kv-transfer-config", json.dumps(transfer | {"kv_connector_extra_config": store})),
        *("--load-format", "auto", "--root-path", "/v1", "--api-key", str(tmp_path / "sesame")),
    )
    for path in ("traces/rank0.json", "store/block", "logs/rccl.7"):
        assert made.on_host(tmp_path / path) == (tmp_path / path, True)
    for path in ("a.csv", "b.csv", "certs"):
        assert made.on_host(tmp_path / path) == (tmp_path / path, False)
    assert made.workdir == str(tmp_path)
    assert not {tmp_path, tmp_path / "auto", tmp_path / "sesame"} & set(made.mounts)


def test_what_cannot_be_carried_is_named(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("NCCL_DEBUG_FILE", str(tmp_path / "rccl.log"))
    monkeypatch.setenv("HIP_PATH", "/opt/rocm")
    words = [FLASH, "--arch", "gfx950", "--docker", "--json", "--allowed-local-media-path", "/"]
    status, out, err = run(capsys, "serve", *words)
    made, names = Container(json.loads(out)["argv"]), ("media-path", "NCCL_DEBUG_FILE", "HIP_PATH")
    assert status == 0 and not {Path("/"), tmp_path} & set(made.mounts)
    assert all(name in line for name, line in zip(names, err.splitlines(), strict=True))
    assert "HIP_PATH" not in made.env


def test_a_service_on_the_hosts_loopback_is_reached_and_the_server_stays_local(container):
    events = {"enable_kv_cache_events": True, "endpoint": "tcp://127.0.0.1:5557"}
    made = container(FLASH, "--kv-events-config", json.dumps(events))
    assert "--network=host" in made.options and made.words[-2:] == ["--host", "127.0.0.1"]


@pytest.mark.parametrize(
    ("flags", "has_peers"),
    [
        ("", False),
        ("--nnodes 2 -pp 2 --master-addr 127.0.0.1", True),
        ("--recipe deepep-ll -dp 16 -dpa 127.0.0.1", True),
        ("--recipe prefill", True),
    ],
)
def test_peers_get_the_hosts_network(flags, has_peers, container):
    options = set(container(FLASH, *flags.split()).options)
    assert ({"--network=host", "--device=/dev/infiniband"} <= options) == has_peers
    assert ("127.0.0.1:8000:8000" in options) != has_peers
