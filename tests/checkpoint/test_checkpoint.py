"""Configs and shard headers as users really have them, through `doctor --checkpoint-only`."""

import dataclasses
import json
import shutil
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tests import published
from vllm_dsv4_rocm import cli
from vllm_dsv4_rocm.checkpoint import headers, released, spec, tiny
from vllm_dsv4_rocm.errors import SetupError

SHARD = "model.safetensors"
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 600) | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=4), inner, max_size=2)
    ),
    max_leaves=5,
)


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint(), tmp_path / "model")


def doctor(folder, capsys):
    status = cli.main(["doctor", str(folder), "--checkpoint-only", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert status == (not report["ok"]) == bool(report["checkpoint"]["problems"])
    return report["checkpoint"]


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / SHARD).items()}
    change(tensors)
    save_file(tensors, folder / SHARD)


def with_index(folder):
    places = {"a": SHARD, "b": "model-00002.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


DAMAGE = {
    "is cut short: ": lambda f: (f / SHARD).write_bytes((f / SHARD).read_bytes()[:-5]),
    "cut short within its header": lambda f: (f / SHARD).write_bytes((f / SHARD).read_bytes()[:99]),
    "Git LFS pointer": lambda f: (f / SHARD).write_text("version https://git-lfs.github.com/spec"),
    "over 100 MB": lambda f: (f / SHARD).write_bytes(struct.pack("<Q", 100_000_001) + b"{"),
    "no .safetensors file": lambda f: (f / SHARD).unlink(),
    "model-00002.safetensors is missing": with_index,
    "norm.weight is missing": lambda f: edit_tensors(f, lambda t: t.pop("norm.weight")),
    "extra is not implied": lambda f: edit_tensors(
        f, lambda t: t.update(extra=t["norm.weight"] + 1)
    ),
    "is I64 [384, 6], but the config implies I64 [512, 6]": lambda f: edit_config(
        f, vocab_size=512
    ),
    "model_type is 'llama'": lambda f: edit_config(f, model_type="llama"),
    "awq quantisation": lambda f: edit_config(f, quantization_config={"quant_method": "awq"}),
    "a positive multiple of 128": lambda f: edit_config(f, hidden_size=200),
    "not valid JSON": lambda f: (f / "config.json").write_text('{"model_type": '),
    "No such file": lambda f: (f / "config.json").unlink(),
    "neither a folder": shutil.rmtree,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(cause, folder, capsys):
    DAMAGE[cause](folder)
    assert cause in doctor(folder, capsys)["problems"][0]


@pytest.mark.parametrize("kind", ["fp4", "fp8", "bf16"])
@pytest.mark.parametrize("draft", [None, "mtp", "dspark"])
def test_what_tiny_writes_is_whole(kind, draft, tmp_path, capsys):
    assert (
        cli.main(["tiny", str(tmp_path), "--format", kind, *["--draft", draft] * bool(draft)]) == 0
    )
    capsys.readouterr()
    report = doctor(tmp_path, capsys)
    assert (report["problems"], report["format"]) == ([], kind)
    assert any(name.startswith("mtp.") for name in headers.read_header(tmp_path / SHARD)) == bool(
        draft
    )


def test_tiny_overwrites_only_its_own(folder, capsys):
    assert cli.main(["tiny", str(folder), "--seed", "1"]) == 0
    (folder / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert cli.main(["tiny", str(folder)]) == 1
    assert "holds other files" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_from_windows_reads_the_same(encoding, folder):
    path = folder / "config.json"
    original = spec.read_json(path)
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert spec.read_json(path) == original


def test_a_config_saved_by_transformers_reads_the_same(checkpoint, tmp_path):
    import transformers

    folder = checkpoint(draft="dspark")
    transformers.DeepseekV4Config.from_pretrained(folder).save_pretrained(tmp_path)
    original, saved = (spec.read_json(f / "config.json") for f in (folder, tmp_path))
    assert "compress_ratios" not in saved and spec.parse(saved) == spec.parse(original)


@given(st.sampled_from(sorted(tiny.config(draft="dspark"))), JSON)
def test_any_config_value_is_read_or_refused_by_name(key, value):
    try:
        assert spec.parse(tiny.config(draft="dspark") | {key: value}).hidden_size % 128 == 0
    except SetupError as error:
        assert "config" in str(error) or "checkpoint" in str(error)


@given(
    st.binary(max_size=20)
    | st.fixed_dictionaries(
        {
            "dtype": st.just("U8") | JSON,
            "shape": st.just([2, 3]) | JSON,
            "data_offsets": st.just([0, 6]) | JSON,
        }
    ).map(lambda entry: json.dumps({"x": entry}).encode())
)
def test_any_header_is_read_or_refused_by_name(text):
    try:
        assert list(headers.parse_header(text, 6, "shard")) == ["x"]
    except SetupError as error:
        assert str(error).startswith("shard ")


def test_the_real_headers_fit_their_config(tmp_path, capsys):
    assert published.write_hollow(tmp_path) == published.PRUNED_TOTALS
    report = doctor(tmp_path, capsys)
    assert (report["problems"], report["layers"]) == ([], 43)


@pytest.mark.parametrize(
    ("name", "first", "dated"),
    [("flash", published.FLASH, published.FLASH_0731), ("pro", published.PRO, published.PRO_0813)],
)
def test_our_shapes_equal_the_published_configs(name, first, dated):
    ours = spec.parse(released.config(name, draft="mtp"))
    assert ours == spec.parse(first)
    draft = {
        "dspark_layers": tuple(dated["dspark_target_layer_ids"]),
        "markov_rank": dated["dspark_markov_rank"],
    }
    assert dataclasses.replace(ours, **draft) == spec.parse(dated)
