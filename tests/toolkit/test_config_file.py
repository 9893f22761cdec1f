"""The limits on a `--config` file."""

import codecs
import os

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.recipes import config_file


def aliases(levels, width):
    rows = [f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * width)}]" for n in range(1, levels + 1)]
    return "\n".join(["k0: &k0 x", *rows])


BAD = {
    "deep": ("a: " + "[" * 5000 + "]" * 5000, "nested over 32 deep"),
    "deep through aliases": (aliases(40, 1), "nested over 32 deep"),
    "many aliases": (aliases(10, 9), "over 10,000 values"),
    "a long text, many times": (f"a: &a {'x' * 99_999}\nb: [{'*a,' * 20}]", "characters once"),
    "an alias of itself": ("a: &a [*a]", "inside its anchor"),
    "an alias of itself, redefined": ("b: &a 1\na: &a [*a]", "inside its anchor"),
    "large": ("#" * (1 << 20), "the limit is 262,144"),
    "a long number": ("port: " + "9" * 5000, "YAML cannot read"),
    "empty": ("", "must hold flags"),
    "a list": ("- port", "must hold flags"),
    "a number for a flag": ("1: 2", "must hold flags"),
    "a tab": ("a:\n\tb: 1", "not valid YAML, at line 2"),
    "UTF-16": ("port: 1".encode("utf-16"), "Save it as UTF-8"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_file_is_refused_with_its_cause(case, tmp_path):
    text, cause = BAD[case]
    (file := tmp_path / "a.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(SetupError, match=cause):
        config_file.check(str(file))


def test_a_pipe_is_not_opened(tmp_path):
    os.mkfifo(pipe := tmp_path / "a.yaml")
    with pytest.raises(SetupError, match="not a regular file"):
        config_file.check(str(pipe))


def test_vllm_reads_a_file_saved_on_windows(tmp_path):
    from vllm_dsv4_rocm.toolkit.recipes.flags import Flags

    text = b"tensor-parallel-size: &n 2\r\npipeline_parallel_size: *n\r\n"
    (file := tmp_path / "a.yaml").write_bytes(codecs.BOM_UTF8 + text)
    args = Flags(["a/b", "--config", str(file)]).args
    assert (args.tensor_parallel_size, args.pipeline_parallel_size) == (2, 2)


@given(st.text("ab:-[]{}&*!,'\"\n 1<", max_size=24))
def test_what_passes_is_a_table_and_the_rest_gets_one_line(tmp_path_factory, text):
    (file := tmp_path_factory.getbasetemp() / "any.yaml").write_text(f"a: {text}")
    try:
        config_file.check(str(file))
    except SetupError as error:
        assert "\n" not in str(error) and str(file) in str(error)
    else:
        assert isinstance(yaml.safe_load(file.read_text()), dict)
