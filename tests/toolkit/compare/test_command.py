"""`compare` from end to end: with real servers on a CPU, and with mocks of an MI300X's."""

import json
import socket
import sys
from pathlib import Path

import psutil
import pytest

from tests.toolkit.commands import PRO_0813, folder_with, refusal, run
from vllm_dsv4_rocm.checkpoint import tiny
from vllm_dsv4_rocm.toolkit.compare import session
from vllm_dsv4_rocm.toolkit.recipes import machine

OUTPUT = Path("dsv4-compare")
FILES = {"report.md", "results.json", "chart.png", "ours.log", "stock.log"}
SMALL = ["--context", 768, "--turns", 2, "--turn-tokens", 16, "--concurrency", 2, 1]


def results(folder=OUTPUT):
    return json.loads((folder / "results.json").read_text())


def texts(folder=OUTPUT):
    return {p.name: p.read_text() for p in folder.iterdir() if p.is_file() and p.suffix != ".png"}


@pytest.fixture(autouse=True)
def leaves_no_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.fixture
def model(tmp_path):
    return folder_with(tiny.config(draft="dspark"), tmp_path / "secret-project")


@pytest.fixture
def mocked(model, tmp_path, monkeypatch, capsys):
    """Gives the command, with a fault for either server."""
    monkeypatch.setattr(machine, "present", lambda: machine.of_cards("mi300x", 2))
    monkeypatch.setattr(session, "VLLM", (sys.executable, Path(__file__).with_name("mock_vllm.py")))
    monkeypatch.setenv("MOCK_RECORD", str(tmp_path / "record"))

    def command(*words, ours="", stock=""):
        monkeypatch.setenv("MOCK_OURS", ours)
        monkeypatch.setenv("MOCK_STOCK", stock)
        return run(capsys, "compare", model, *SMALL, *words)

    return command


def recorded(side, key):
    entries = map(json.loads, Path("record").read_text().splitlines())
    return [entry[key] for entry in entries if entry["side"] == side and key in entry]


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("generation", "words"),
    [
        ("v4", ["--layers", 3, "--concurrency", 2]),
        pytest.param("v4.1", ["--concurrency", 1, "-tp", 2], marks=pytest.mark.full),
        pytest.param("v4", ["--real-weights", "--concurrency", 1], marks=pytest.mark.full),
    ],
)
def test_two_real_servers_on_a_cpu(generation, words, checkpoint, capsys):
    folder = checkpoint("fp4", "dspark", generation)
    status, out, err = run(capsys, "compare", folder, "--cpu", *words)
    assert status == 0, (out, err, texts())
    assert "Verdict: the rehearsal passed" in out and "Stock vLLM" not in out
    assert {path.name for path in OUTPUT.iterdir()} == FILES
    found = results()
    assert found["difference"]["prompt"] < 1e-3 < 0.5 < found["difference"]["unrelated"]
    for server in (found["ours"], found["stock"]):
        assert "dsv4_rocm_model_info model_class=plugin" in server["gauges"]
        assert all(point["hit_rate"] > 0.6 and point["drafts"] for point in server["points"])
        assert max(point["acceptance_length"] for point in server["points"]) > 2
    private = (str(folder), str(Path.cwd()), sys.prefix, socket.gethostname())
    assert not any(word in text for word in private for text in texts().values())


def test_both_servers_get_the_same_conversations_and_the_folder_gives_nothing_away(
    mocked, monkeypatch, tmp_path
):
    private = {"HF_TOKEN": "hf_abcdefgh", "VLLM_API_KEY": "sk-operator", "LOGNAME": "alice"}
    for name, value in (private | {"HTTP_PROXY": "http://bob:pw@127.0.0.1:9"}).items():
        monkeypatch.setenv(name, value)
    status, out, err = mocked("--hf-token", "hf_flagged", "--stock-flags", "A=b --seed 7")
    assert status == 0 and "Stock vLLM: concurrency 2." in err and "\nVerdict: " in out
    ours, stock = recorded("OURS", "prompt"), recorded("STOCK", "prompt")
    assert sorted(ours) == sorted(stock) and len(ours) == 3 * (1 + 2 * 2) + 1
    homes = {(p[0], p[1], rank) for p, rank in zip(ours, recorded("OURS", "rank"), strict=True)}
    assert sorted(rank for *_, rank in homes) == ["0", "0", "1"]
    assert ["--seed" in recorded(side, "argv")[0] for side in ("OURS", "STOCK")] == [False, True]
    point = results()["stock"]["points"][1]
    assert point["hit_rate"] == pytest.approx((768 + 784) / (784 + 800))
    assert point["acceptance_length"] == pytest.approx(3.75)
    assert results()["stock"]["gpus"] == 2 and results()["stock"]["command"].count("A=b") == 1
    assert (OUTPUT / "chart.png").read_bytes().startswith(b"\x89PNG")
    assert set(texts()) == FILES - {"chart.png"} and "HF_TOKEN" in texts()["ours.log"]
    secrets = [
        *private.values(),
        *recorded("OURS", "key"),
        "hf_flagged",
        "bob:pw",
        "secret-project",
    ]
    for word in (*secrets, socket.gethostname(), str(tmp_path), f"{Path.home()}/"):
        assert not any(word in text for text in texts().values()), word


@pytest.mark.parametrize(
    ("faults", "cause"),
    [
        ({"ours": "handed over"}, "vLLM's own class serves, for --monokernel"),
        ({"ours": "other class"}, "does not name the plugin"),
        ({"stock": "other class"}, "the plugin is on in this server"),
        ({"stock": "no start"}, "Its log has: OutOfMemoryError: HIP out of memory"),
        ({"stock": "crash"}, "Stock vLLM: "),
        ({"stock": "wrong"}, "log-probabilities differ"),
        ({"ours": "wrong decode"}, "log-probabilities differ"),
        ({"ours": "no cache", "stock": "no acceptance"}, "missed even at the lowest concurrency. "
         "Stock vLLM: the acceptance length is not"),
    ],
)  # fmt: skip
def test_figures_that_are_unfit_to_compare_fail(faults, cause, mocked):
    status, out, _ = mocked(**faults)
    assert status == 1 and "Verdict: FAILED" in out and cause in out
    assert cause in texts()["report.md"]
    assert "stock" not in faults or len(results()["ours"]["points"]) == 2


def test_a_signal_keeps_the_figures_so_far_and_the_earlier_run(mocked):
    status, out, _ = mocked(stock="SIGINT")
    assert status == 130 and "unfinished" in out
    assert [len(results()[side]["points"]) for side in ("ours", "stock")] == [2, 1]
    before = texts()
    status, out, _ = mocked(ours="SIGTERM")
    assert status == 130 and "dsv4-compare/unfinished-1/report.md" in out and texts() == before
    assert len(results(OUTPUT / "unfinished-1")["ours"]["points"]) == 1
    assert mocked()[0] == 0 and results()["stock"]["cold_ms"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--layers", 2], "--layers from 3 to 4"),
        (["--context", 9000], "the servers take 8192"),
        (["--context", 100], "--context needs at least"),
        (["--acceptance-length", "nan"], "from 1 to 7"),
        (["--port", 1], "must choose --port"),
        (["--stock-flags=--load-format=dummy"], "must choose --load-format"),
        (["--stock-flags", "'"], "Cannot read --stock-flags"),
        (["--stock-flags", "-sc.num_speculative_tokens 3"], "need one draft"),
        (["--output", "."], "holds other files"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(words, cause, model, mocked, capsys):
    assert cause in refusal(capsys, "compare", model, *SMALL, *words)
    assert not Path("record").exists() and not OUTPUT.exists()


def test_a_model_that_does_not_fit_is_refused_before_anything_starts(mocked, hub, capsys):
    said = refusal(capsys, "compare", PRO_0813, *SMALL)
    assert "On 2 x MI300X" in said and "--layers" in said
    assert not Path("record").exists() and not OUTPUT.exists()
    for words in (["--layers", 8], ["--force"]):
        assert run(capsys, "compare", PRO_0813, *SMALL, *words)[0] == 0


@pytest.mark.cpu
def test_a_cpu_is_used_only_when_it_is_asked_for(model, hub, capsys):
    assert "PyTorch sees no GPU" in refusal(capsys, "compare", model)
    whole = "deepseek-ai/DeepSeek-V4-Pro"
    assert "too large for a CPU" in refusal(capsys, "compare", whole, "--cpu")
