"""What each target of the Dockerfile would run. The file is read, never built."""

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from vllm_dsv4_rocm import compat

ROOT = Path(__file__).parents[1]


@dataclass
class Stage:
    parent: str
    steps: list = field(default_factory=list)
    """Pairs of an instruction and its text, with build arguments filled in."""


def read(**given):
    """The stages by name. As in Docker, an argument holds only where it is declared."""
    text = re.sub(r"(?m)^\s*#.*\n", "", (ROOT / "Dockerfile").read_text()).replace("\\\n", " ")
    stages, before_any_stage = {}, {}
    scope = before_any_stage

    def filled(text, values):
        return re.sub(r"\$\{(\w+)\}", lambda name: values[name[1]], text)

    for line in filter(str.strip, text.splitlines()):
        instruction, rest = line.split(maxsplit=1)
        if instruction == "FROM":
            parent, _, name = filled(rest, before_any_stage).partition(" AS ")
            stage = stages[name or len(stages)] = Stage(parent)
            scope = {}
        elif instruction in ("ARG", "ENV"):
            name, _, value = shlex.split(rest)[0].partition("=")
            scope[name] = given.get(name, value)
            if instruction == "ENV":
                stage.steps.append((instruction, rest))
        else:
            stage.steps.append((instruction, filled(rest, scope)))
    return stages


def build(target=None, **given):
    """The outside images that a target starts from, and every step that it needs."""
    stages = read(**given)
    images, steps = set(), []

    def visit(name):
        if name not in stages:
            images.add(name)
            return
        visit(stages[name].parent)
        for instruction, text in stages[name].steps:
            for source in re.findall(r"--from=(\S+)", text):
                visit(source)
            steps.append((instruction, text))

    visit(target or list(stages)[-1])
    return images, steps


def commands(steps, *words):
    """The shell commands among `steps` that hold all of `words`."""
    scripts = [text for instruction, text in steps if instruction == "RUN"]
    every = [shlex.split(command) for script in scripts for command in script.split("&&")]
    return [command for command in every if set(words) <= set(command)]


def after(flag, command):
    return command[command.index(flag) + 1]


@pytest.mark.parametrize("target", [None, "deepep"])
def test_each_target_is_the_supported_vllm_with_the_plugin(target):
    (image,), steps = build(target)
    release = re.fullmatch(r"vllm/vllm-openai-rocm:v(\d+\.\d+)\.\d+", image)
    assert release and release[1] == compat.SUPPORTED_VLLM
    assert commands(steps, "pip", "install", ".")
    assert all("--no-deps" in command for command in commands(steps, "pip"))
    assert [text for step, text in steps if step == "ENTRYPOINT"] == ['["vllm", "serve"]']


def test_the_default_target_adds_only_our_wheel():
    _, steps = build()
    assert commands(steps) == [["pip", "install", "--no-deps", "--no-build-isolation", "."]]
    assert {instruction for instruction, _ in steps} == {"WORKDIR", "COPY", "RUN", "ENTRYPOINT"}


def test_deepep_has_vllms_pins_and_flags():
    _, steps = build("deepep")
    (setup,) = commands(steps, "setup.py")
    assert {"--rocm-explicit-ctx", "PYTORCH_ROCM_ARCH=gfx942;gfx950"} <= set(setup)
    flags = {"--variant": "rocm", "--nic": "cx7", "--rocm-gfx942-fp8-fnuz-max": "224"}
    assert {flag: after(flag, setup) for flag in flags} == flags
    assert "--aiter-moe" not in setup
    (checkout,) = commands(steps, "git", "checkout")
    assert checkout[-1] == "e38ca42b"
    (clone,) = commands(steps, "https://github.com/linux-rdma/rdma-core.git")
    assert after("--branch", clone) == "v62.0"
    assert not any("rocshmem" in text.lower() for _, text in steps), "the image has its own"


def test_deepep_installs_what_its_other_stages_build():
    _, steps = build("deepep")
    copies = [text.split()[1:] for step, text in steps if step == "COPY" and "--from" in text]
    (libraries, root), (wheels, landed) = copies
    assert root == "/" and commands(steps, f"DESTDIR={libraries}") and commands(steps, "ldconfig")
    assert after("--dist-dir", *commands(steps, "setup.py")) == wheels
    assert commands(steps, "pip", "install", f"{landed}/*.whl")


def test_nothing_comes_from_a_moving_branch():
    for stage in read().values():
        for step in stage.steps:
            pins = [command[-1] for command in commands([step], "git", "checkout")]
            pins += [after("--branch", clone) for clone in commands([step], "clone", "--branch")]
            assert len(pins) == len(commands([step], "git", "clone"))
            assert all(re.fullmatch(r"[0-9a-f]{8,40}|v\d+(\.\d+)+", pin) for pin in pins)
            assert step[0] != "ADD" and not commands([step], "curl") + commands([step], "wget")


def test_the_build_arguments_reach_their_commands():
    images, steps = build(
        "deepep", BASE="mine:1", ARCHITECTURES="gfx950", NIC="thor2", DEEPEP_COMMIT="1234abcd"
    )
    (setup,) = commands(steps, "setup.py", "PYTORCH_ROCM_ARCH=gfx950")
    assert images == {"mine:1"} and after("--nic", setup) == "thor2"
    assert commands(steps, "git", "checkout", "1234abcd")


def test_the_manual_builds_deepep_as_the_dockerfile_does():
    manual = (ROOT / "docs/expert-parallel.md").read_text().replace("\\\n", " ")
    _, steps = build("deepep")
    (setup,), (checkout,) = commands(steps, "setup.py"), commands(steps, "git", "checkout")
    options = setup[setup.index("setup.py") : setup.index("bdist_wheel")]
    assert " ".join(options) in " ".join(manual.split())
    assert f"git checkout {checkout[-1][:8]}" in manual
