"""Configs and shard headers as users really have them, through `doctor --checkpoint-only`."""

import codecs
import dataclasses
import json
import os
import shutil
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tests import published
from vllm_dsv4_rocm import cli
from vllm_dsv4_rocm.checkpoint import files, generations, headers, released, tiny
from vllm_dsv4_rocm.errors import SetupError

SHARD, INDEX = "model.safetensors", "model.safetensors.index.json"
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


def doctor(folder, capsys, *options):
    status = cli.main(["doctor", str(folder), "--checkpoint-only", "--json", *options])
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


def with_index(folder, *shards):
    (folder / INDEX).write_text(json.dumps({"weight_map": dict(enumerate(shards))}))


def with_mark(path):
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())


def with_marked_index(folder):
    with_index(folder, SHARD)
    with_mark(folder / INDEX)


def edit_rope(folder, **changes):
    edit_config(folder, rope_scaling=tiny.config()["rope_scaling"] | changes)


def as_sharded_state(folder):
    with_index(folder, SHARD)
    edit_tensors(folder, lambda tensors: tensors.update(fused=tensors.pop("norm.weight")))
    (folder / SHARD).rename(folder / "model-rank-0-part-0.safetensors")


def in_subfolder(folder):
    (folder / "tensors").mkdir()
    (folder / SHARD).rename(folder / "tensors" / SHARD)
    with_index(folder, f"tensors/{SHARD}", f"./tensors/{SHARD}")


def respell(tensors):
    for name in list(tensors):
        tensors[f"model.{name.replace('.scale', '.weight_scale_inv')}"] = tensors.pop(name)


DAMAGE = {
    "is cut short: ": lambda f: (f / SHARD).write_bytes((f / SHARD).read_bytes()[:-5]),
    "cut short within its header": lambda f: (f / SHARD).write_bytes((f / SHARD).read_bytes()[:99]),
    "Git LFS pointer": lambda f: (f / SHARD).write_text("version https://git-lfs.github.com/spec"),
    "over 100 MB": lambda f: (f / SHARD).write_bytes(struct.pack("<Q", 100_000_001) + b"{"),
    "no .safetensors file": lambda f: (f / SHARD).unlink(),
    "model-00002.safetensors is missing": lambda f: with_index(f, SHARD, "model-00002.safetensors"),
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
    "config.json starts with a byte-order mark": lambda f: with_mark(f / "config.json"),
    "index.json starts with a byte-order mark": with_marked_index,
    "tokenizer.json starts with a byte-order mark": lambda f: with_mark(f / "tokenizer.json"),
    "tokenizer_config.json starts with a": lambda f: with_mark(f / "tokenizer_config.json"),
    "has no tokenizer.json": lambda f: (f / "tokenizer.json").unlink(),
    "is not a tokenizer": lambda f: (f / "tokenizer.json").write_text("{}"),
    "norm_topk_prob": lambda f: edit_config(f, norm_topk_prob="false"),
    "use_cache": lambda f: edit_config(f, use_cache="true"),
    "no attribute 'bf16'": lambda f: edit_config(f, torch_dtype="bf16"),
    "rope_scaling": lambda f: edit_config(f, rope_scaling=None),
    "yarn": lambda f: edit_rope(f, type="linear"),
    "factor": lambda f: edit_rope(f, factor="16"),
    "refuses a file outside the folder": lambda f: with_index(f, f"../{SHARD}"),
    "no weight_map of file names": lambda f: with_index(f, "a\0b"),
    "not a regular file": lambda f: os.mkfifo(f / "pipe.safetensors"),
    "over 10,000 shards": lambda f: with_index(f, *map(str, range(10_001))),
}
# Each with a word of the note that it earns.
HARMLESS = {
    "macOS's twin": (lambda f: (f / f"._{SHARD}").write_bytes(b"\0\5\26\7"), None),
    "shards in a subfolder": (in_subfolder, None),
    "no tokenizer_config.json": (lambda f: (f / "tokenizer_config.json").unlink(), None),
    "other spellings": (lambda f: edit_tensors(f, respell), None),
    "a copy that the index leaves out": (
        lambda f: (with_index(f, SHARD), shutil.copy(f / SHARD, f / "old.safetensors")),
        "old.safetensors",
    ),
    "sharded_state": (as_sharded_state, "sharded_state"),
    "pickles": (lambda f: (f / SHARD).rename(f / "pytorch_model.bin"), "not checked"),
    "Quark": (
        lambda f: edit_config(f, quantization_config={"quant_method": "quark"}),
        "vLLM's own class",
    ),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(cause, folder, capsys):
    DAMAGE[cause](folder)
    assert cause in doctor(folder, capsys)["problems"][0]


@pytest.mark.parametrize("form", HARMLESS)
def test_what_vllm_loads_passes(form, folder, capsys):
    change, note = HARMLESS[form]
    change(folder)
    report = doctor(folder, capsys)
    assert report["problems"] == []
    assert [note in line for line in report["notes"]] == [True] * bool(note)


def test_experts_of_another_format_are_one_problem(checkpoint, tmp_path, capsys):
    folder = shutil.copytree(checkpoint("fp8"), tmp_path / "model")
    edit_config(folder, expert_dtype=None)
    (problem,) = doctor(folder, capsys)["problems"]
    assert 'Set "expert_dtype": "fp8"' in problem


def test_the_cache_is_what_vllm_demands(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(published.FLASH))
    report = doctor(tmp_path, capsys)
    demands = {16384: 16.3, 8192: 10.1, 2048: 5.4}
    assert report["cache_gib_a_million_tokens"] == demands[report["max_num_batched_tokens"]]


def test_a_second_checkpoint_is_one_problem_that_names_a_tensor(folder, capsys):
    shutil.copy(folder / SHARD, folder / "old.safetensors")
    (problem,) = doctor(folder, capsys)["problems"]
    assert problem.split()[1] in headers.read_header(folder / SHARD)
    assert f"stored twice, in {SHARD} and in old.safetensors" in problem


def test_the_report_is_plain_and_ends_with_a_verdict_and_a_step(folder, capsys):
    folder = folder.rename(folder.with_name("my [red] model"))
    assert cli.main(["doctor", str(folder), "--checkpoint-only"]) == 0
    out, err = capsys.readouterr()
    assert out.isascii() and "\x1b" not in out and not err
    assert out.splitlines()[-2:] == [
        "Verdict: no problem was found in the checkpoint.",
        f"Next: dsv4-rocm plan '{folder}'",
    ]
    (folder / SHARD).unlink()
    assert cli.main(["doctor", str(folder), "--checkpoint-only"]) == 1
    assert capsys.readouterr().out.splitlines()[-2].startswith("Verdict: FAILED")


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


def test_a_config_saved_by_transformers_reads_the_same(checkpoint, tmp_path, capsys):
    import transformers

    folder = checkpoint(draft="dspark")
    transformers.DeepseekV4Config.from_pretrained(folder).save_pretrained(tmp_path)
    original, saved = (files.read_json(f / "config.json") for f in (folder, tmp_path))
    assert "compress_ratios" not in saved and generations.parse(saved) == generations.parse(
        original
    )
    (tmp_path / SHARD).symlink_to(folder / SHARD)
    assert doctor(tmp_path, capsys, "--skip-tokenizer-init")["problems"] == []


@given(st.sampled_from(sorted(tiny.config(draft="dspark"))), JSON)
def test_any_config_value_is_read_or_refused_by_name(key, value):
    try:
        assert generations.parse(tiny.config(draft="dspark") | {key: value}).hidden_size % 128 == 0
    except SetupError as error:
        assert "config" in str(error) or "checkpoint" in str(error)


def test_the_real_headers_fit_their_config(tmp_path, capsys):
    assert published.write_hollow(tmp_path) == published.PRUNED_TOTALS
    report = doctor(tmp_path, capsys, "--skip-tokenizer-init")
    assert (report["problems"], report["layers"]) == ([], 43)


@pytest.mark.parametrize(
    ("name", "first", "dated"),
    [("flash", published.FLASH, published.FLASH_0731), ("pro", published.PRO, published.PRO_0813)],
)
def test_our_shapes_equal_the_published_configs(name, first, dated):
    ours = generations.parse(released.config(name, draft="mtp"))
    assert ours == generations.parse(first)
    draft = {
        "dspark_layers": tuple(dated["dspark_target_layer_ids"]),
        "markov_rank": dated["dspark_markov_rank"],
    }
    assert dataclasses.replace(ours, **draft) == generations.parse(dated)
