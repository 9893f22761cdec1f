"""The tuner's file, and what start-up does with a sound one, a foreign one and a damaged one."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

from dsv4_kernels import gpus
from dsv4_kernels.device import adapt
from dsv4_kernels.registry import OPS
from dsv4_kernels.tiles import ANY, Thresholds, Tile
from vllm_dsv4_rocm import compat, settings
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.runtime import deployed, tuning

MI300X = gpus.AMD_GPUS["gfx942"]


def retiled(gpu):
    """Another tile for every hyper-connection."""
    table = {bound: dataclasses.replace(x, gate_num_warps=1) for bound, x in gpu.tiles.mhc.items()}
    return dataclasses.replace(gpu.tiles, mhc=table)


def write(folder, gpu, tiles=None):
    path = tuning.path_for(folder, gpu)
    tuning.save(path, gpu, tuning.Tuning(tiles or retiled(gpu), {"mhc": "triton"}), {})
    return path


@pytest.mark.parametrize("other", [*gpus.AMD_GPUS.values(), gpus.HOPPER], ids=lambda gpu: gpu.name)
def test_any_gpus_tiles_survive_the_file(other, tmp_path):
    found = tuning.read(write(tmp_path, gpus.INTERPRETER, other.tiles), gpus.INTERPRETER)
    assert found == tuning.Tuning(other.tiles, {"mhc": "triton"})
    assert [path.name for path in tmp_path.iterdir()] == ["interpreter-4cu.json"]


def test_thresholds_survive_the_file(tmp_path):
    tiles = dataclasses.replace(MI300X.tiles, thresholds=Thresholds(min_fp8_rows=130))
    assert tuning.read(write(tmp_path, MI300X, tiles), MI300X).tiles == tiles != MI300X.tiles


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(encoding, tmp_path):
    path = write(tmp_path, MI300X)
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert tuning.read(path, MI300X).tiles == retiled(MI300X)


def last_tile(**fields):
    return lambda content: content["tiles"]["mhc"]["any"].update(fields)


GREEDY = dataclasses.replace(MI300X.tiles.paged_few_heads[ANY], programs_per_cu=64)
EDITS = {
    "has format 2": lambda content: content.update(format=2),
    "another GPU, gfx950-256cu": lambda content: content.update(device="gfx950-256cu"),
    "lacks 'tiles'": lambda content: content.pop("tiles"),
    "triton or aiter": lambda content: content["faster"].update(mhc="flydsl"),
}
TABLE_EDITS = {
    "gemm (this release has no such table": lambda content: content["tiles"].update(gemm={}),
    "and then ANY": lambda content: content["tiles"]["mhc"].pop("any"),
    "mhc.any.block_m: Input should be a valid integer": last_tile(block_m="16"),
    "mhc.any.blocks": last_tile(blocks=1),
    "block_k must be a power of two": last_tile(block_k=48),
    "must be a power of two)": lambda content: content["tiles"].update(
        thresholds={"max_tokens_by_token": 3}
    ),
    "outgrow the reserved scratch": lambda content: content["tiles"].update(
        paged_few_heads={"any": dataclasses.asdict(GREEDY)}
    ),
}
OTHER_TOP_K = {ANY: Tile(num_warps=2)}


def edited(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))
    return path


@pytest.mark.parametrize("cause", TABLE_EDITS)
def test_a_table_that_breaks_a_rule_is_named_and_the_others_are_kept(cause, tmp_path):
    path = write(tmp_path, MI300X, dataclasses.replace(retiled(MI300X), top_k=OTHER_TOP_K))
    found = tuning.read(edited(path, TABLE_EDITS[cause]), MI300X)
    assert cause in found.losses(path) and len(found.dropped) == 1
    assert set(tuning.tuned_tables(MI300X, found.tiles)) == {"mhc", "top_k"} - set(found.dropped)


def test_a_file_of_a1b959a_opens_whole():
    """That release's `save` wrote it, with gfx950's tiles as the winners on gfx942."""
    path = Path(__file__).with_name("tuned_by_a1b959a.json")
    found, stored = tuning.read(path, MI300X), json.loads(path.read_text())
    assert not found.dropped and found.faster == stored["faster"] and len(stored["tiles"]) > 10
    for name, table in stored["tiles"].items():
        for fields, tile in zip(table.values(), getattr(found.tiles, name).values(), strict=True):
            assert tile is None if fields is None else fields.items() <= vars(tile).items()


@pytest.mark.parametrize("cause", EDITS)
def test_an_unusable_file_is_named_with_the_cause(cause, tmp_path):
    path = edited(write(tmp_path, MI300X), EDITS[cause])
    found, warning = tuning.find(tmp_path, False, MI300X)
    assert found is None and warning.startswith(str(path)) and "\n" not in warning
    assert cause in warning


@pytest.mark.parametrize(
    "text", [b"", b"[]", b"\xff\xfe\x00", b"[" * 100_000, b" " * (5 << 20)], ids=len
)
def test_what_is_no_tuning_at_all_is_named(text, tmp_path):
    (path := tuning.path_for(tmp_path, MI300X)).write_bytes(text)
    found, warning = tuning.find(tmp_path, False, MI300X)
    assert found is None and warning.startswith(f"{path} is ")


@hypothesis_settings(max_examples=60)
@given(st.data())
def test_no_damage_raises(tmp_path_factory, data):
    folder = tmp_path_factory.getbasetemp() / "tuning"
    folder.mkdir(exist_ok=True)
    text = (path := write(folder, MI300X)).read_bytes()
    at, cut = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 9))
    patch = data.draw(st.sampled_from([b"", b"0", b"-", b"null", b"[]", b"{}", b'"', b"1e999"]))
    path.write_bytes(text[:at] + patch + text[at + cut :])
    found, warning = tuning.find(folder, False, MI300X)
    assert (found is None) == (warning is not None)


def test_the_files_of_other_gpus_are_named(tmp_path):
    write(tmp_path, dataclasses.replace(MI300X, compute_units=38))
    found, warning = tuning.find(tmp_path, False, MI300X)
    assert found is None and "Not used: gfx942-38cu.json" in warning


def test_only_a_folder_that_the_user_named_has_to_exist(tmp_path):
    assert tuning.find(tmp_path / "absent", False, MI300X) == (None, None)
    assert "absent cannot be read" in tuning.find(tmp_path / "absent", True, MI300X)[1]


def test_other_commands_get_the_tiles_that_a_server_would(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_DSV4_ROCM_TUNING", str(tmp_path))
    assert tuning.in_use(MI300X) == MI300X
    write(tmp_path, MI300X)
    assert tuning.in_use(MI300X).tiles == retiled(MI300X)


class TestStartUp:
    @pytest.fixture(autouse=True)
    def machine(self, device, tmp_path, monkeypatch):
        self.device, self.gpu = device, adapt(gpus.AMD_GPUS["gfx90a"], device)
        self.path, self.warnings, self.listed_with = write(tmp_path, self.gpu), [], []
        monkeypatch.setattr(
            compat.logger(), "warning", lambda *args: self.warnings.append(args[0] % args[1:])
        )

    def launches(self, runtime):
        self.listed_with.append(runtime.gpu.tiles)
        return ()

    def start(self, mhc="auto", **more):
        given = dict.fromkeys(settings.BACKEND_CHOICES, "reference")
        given |= {"mhc": mhc, "tuning": str(self.path.parent)}
        flags = settings.load({settings.variable(flag): value for flag, value in given.items()})
        return deployed.build_deployed_runtime(flags, self.device, self.gpu, self.launches, **more)

    def plant(self, monkeypatch, is_wrong, name="mhc_post"):
        op = OPS[name]

        def kernel(gpu, *args):
            gain = 1.03 if is_wrong(gpu) else 1
            return pytree.tree_map_only(torch.Tensor, lambda x: x * gain, op.triton(gpu, *args))

        monkeypatch.setitem(OPS, name, dataclasses.replace(op, triton=kernel))

    def assert_shipped(self, runtime, why):
        assert runtime.gpu == self.gpu and runtime.choices["mhc"].backend == "triton"
        name, kind, reason = runtime.rows()[-1]
        assert (name, kind) == ("tiles", "shipped") and reason == self.warnings[-1]
        assert reason.startswith(str(self.path)) and why in reason

    def test_the_tiles_are_listed_served_and_logged(self):
        runtime = self.start()
        assert self.listed_with == [retiled(self.gpu)] and runtime.gpu.tiles == retiled(self.gpu)
        assert runtime.ops.mhc_step.args == (runtime.gpu,)
        assert runtime.rows()[-1] == ("tiles", "tuned", str(self.path)) and not self.warnings

    def test_a_damaged_file_leaves_the_shipped_tiles(self):
        self.path.write_text(self.path.read_text()[:200])
        self.assert_shipped(self.start(), "is damaged")

    @pytest.mark.parametrize("wanted", ["auto", "triton"])
    def test_so_do_tiles_that_fail_the_self_check(self, wanted, monkeypatch):
        self.plant(monkeypatch, lambda gpu: gpu != self.gpu)
        self.assert_shipped(self.start(wanted), "failed the self-check on mhc_post")

    @pytest.mark.parametrize("cause", ["failed the self-check", "raised ZeroDivisionError"])
    def test_only_the_table_at_fault_is_left_out(self, cause, monkeypatch):
        write(self.path.parent, self.gpu, dataclasses.replace(retiled(self.gpu), top_k=OTHER_TOP_K))
        if "self-check" in cause:
            self.plant(monkeypatch, lambda gpu: gpu.tiles.mhc != self.gpu.tiles.mhc, "mhc_step")
        else:
            self.launches = lambda asked: (
                [] if asked.gpu.tiles.mhc == self.gpu.tiles.mhc else 1 // 0
            )
        runtime = self.start()
        assert list(tuning.tuned_tables(self.gpu, runtime.gpu.tiles)) == ["top_k"]
        assert runtime.rows()[-1] == ("tiles", "tuned", *self.warnings)
        assert "not used: mhc (" in self.warnings[0] and cause in self.warnings[0]

    def test_a_fault_of_the_kernel_itself_is_not_blamed_on_the_file(self, monkeypatch):
        self.plant(monkeypatch, lambda gpu: True)
        with pytest.raises(SetupError, match="_MHC=triton cannot be used"):
            self.start("triton")
        assert not any(str(self.path) in warning for warning in self.warnings)
