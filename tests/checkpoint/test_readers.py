"""The readers of JSON and of shard headers: their limits, and what they make of any input."""

import json
import math
import resource
import shutil
import struct
import subprocess
import sys

import pytest
import safetensors
from hypothesis import given
from hypothesis import strategies as st

from vllm_dsv4_rocm.checkpoint import files, headers, schema
from vllm_dsv4_rocm.errors import SetupError

# Rich in what could be mistaken for structure.
TEXT = st.text('[]{}",\\aé\n', max_size=6)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)
TENSORS = st.dictionaries(
    st.text("ab.", min_size=1, max_size=3),
    st.tuples(st.sampled_from(sorted(schema.ITEM_BYTES)), st.lists(st.integers(0, 3), max_size=3)),
    min_size=1,
    max_size=3,
)


def depth(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


def header_of(tensors):
    header, size = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, size = size, size + schema.ITEM_BYTES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, size]}
    return header, size


def refusal(read, *args):
    """The one line that refuses an input, or None."""
    try:
        read(*args)
    except SetupError as error:
        assert str(error).startswith("x ") and "\n" not in str(error)
        return str(error)
    return None


@given(JSON, st.integers(files.MAX_DEPTH - 4, files.MAX_DEPTH + 1), st.booleans())
def test_json_is_read_exactly_up_to_the_limit_on_nesting(value, levels, is_ascii):
    for _ in range(levels):
        value = {"[": value}
    text = json.dumps(value, ensure_ascii=is_ascii).encode()
    if depth(value) <= files.MAX_DEPTH:
        assert files.parse_json(text, "x") == value
    else:
        assert "nested over 32 deep" in refusal(files.parse_json, text, "x")


@given(JSON, st.integers(0, 40), st.integers(0, 3), st.binary(max_size=3))
def test_damaged_json_is_refused_exactly_when_python_refuses_it(value, at, cut, inserted):
    text = json.dumps({"a": value}).encode()
    text = text[:at] + inserted + text[at + cut :]
    try:
        is_sound = isinstance(json.loads(text.decode()), dict)
    except ValueError:
        is_sound = False
    assert (refusal(files.parse_json, text, "x") is None) == is_sound


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_is_named(encoding):
    assert "byte-order mark" in refusal(files.parse_json, "{}".encode(encoding), "x")


def test_windows_line_ends_and_our_own_marked_files_are_read(tmp_path):
    path = tmp_path / "file"
    path.write_text('{\n"a": "é"}\n', "utf-8", newline="\r\n")
    assert files.read_json(path) == {"a": "é"}
    path.write_text('{"a": 1}', "utf-8-sig")
    assert files.read_json(path, allow_mark=True) == {"a": 1}


@given(TENSORS)
def test_a_sound_header_is_read(tensors):
    header, size = header_of(tensors)
    read = headers.parse_header(json.dumps(header).encode(), size, "x")
    assert read == {name: (dtype, tuple(shape)) for name, (dtype, shape) in tensors.items()}


@given(
    TENSORS,
    st.sampled_from(["shape", "data_offsets", "__metadata__", "entry", "size"]),
    JSON | st.lists(st.integers(-1, 12), max_size=3) | st.dictionaries(TEXT, TEXT, max_size=1),
)
def test_a_changed_header_is_refused_exactly_when_safetensors_refuses_it(tensors, part, value):
    header, size = header_of(tensors)
    first = next(iter(header))
    if part == "size":
        size += len(str(value)) % 3
    elif part in header[first]:
        header[first][part] = value
    else:
        header[first if part == "entry" else part] = value
    text = json.dumps(header).encode()
    try:
        safetensors.deserialize(struct.pack("<Q", len(text)) + text + bytes(size))
        is_sound = True
    except safetensors.SafetensorError:
        is_sound = False
    assert (refusal(headers.parse_header, text, size, "x") is None) == is_sound


@pytest.mark.parametrize("shape", [[1] * (headers.MAX_DIMENSIONS + 1), [0, 1 << 64]])
def test_a_shape_past_the_limits_is_refused(shape):
    header, size = header_of({"a": ("U8", shape)})
    assert "damaged" in refusal(headers.parse_header, json.dumps(header).encode(), size, "x")


def write_sparse(path):
    with path.open("wb") as file:
        file.truncate(8 << 30)


PAST_THE_LIMITS = {
    "the limit is 100,000,000": write_sparse,
    "nested over 32 deep": lambda path: path.write_text("[" * 5000 + "]" * 5000),
    "over 4,000,000 values": lambda path: path.write_text(f'{{"a": [{"{}," * 30_000_000}0]}}'),
    "thousands of digits": lambda path: path.write_text(f'{{"a": {"9" * 5000}}}'),
    "not a regular file": lambda path: path.symlink_to("/dev/zero"),
}


def capped_doctor(folder):
    """Its one problem."""
    options = ("--checkpoint-only", "--skip-tokenizer-init", "--json")
    done = subprocess.run(
        [sys.executable, "-m", "vllm_dsv4_rocm", "doctor", folder, *options],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and not done.stderr
    (problem,) = json.loads(done.stdout)["checkpoint"]["problems"]
    return problem


@pytest.mark.parametrize("cause", PAST_THE_LIMITS)
def test_a_config_past_the_limits_is_refused_within_2_gib(cause, tmp_path):
    PAST_THE_LIMITS[cause](tmp_path / "config.json")
    assert cause in capped_doctor(tmp_path)
    (tmp_path / "config.json").unlink()


def test_a_header_past_the_limits_is_refused_within_2_gib(checkpoint, tmp_path):
    shutil.copy(checkpoint() / "config.json", tmp_path)
    text = b"[" * 5000
    (tmp_path / "x.safetensors").write_bytes(struct.pack("<Q", len(text)) + text)
    assert "header that is nested over 32 deep" in capped_doctor(tmp_path)
