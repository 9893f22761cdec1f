"""What vLLM's ROCm classes for V4 offer and read, from its source: they import only with a GPU."""

import ast
import functools
import importlib.util
import re
from pathlib import Path

VLLM = Path(importlib.util.find_spec("vllm").origin).parent
V4 = VLLM / "models/deepseek_v4"
CLASSES = {
    "target": ("amd/model.py", "DeepseekV4ForCausalLM", "DeepseekV4Model"),
    "mtp": ("amd/mtp.py", "DeepSeekV4MTP", "DeepSeekV4MultiTokenPredictor"),
    "dspark": ("amd/dspark.py", "DSparkDeepseekV4ForCausalLM", "DSparkDeepseekV4Model"),
}
"""The file, the registered class, and the class of its `model`."""
_CALLERS = (
    "v1/worker/*.py",
    "v1/worker/gpu/**/*.py",
    "model_executor/model_loader/**/*.py",
    "model_executor/warmup/*.py",
    "model_executor/models/interfaces*.py",
    "distributed/weight_transfer/**/*.py",
)
# Only for --monokernel and aiter_mega_moe, which are handed over whole.
_HANDED_OVER = ("mono_decode.py", "mega_moe.py")
_FOR_VISION = ("mm_preprocess.py", "vision.py", "vl_model.py", "vl_stub.py")


@functools.cache
def _tree(path):
    return ast.parse(path.read_text())


def _nodes(paths):
    return (node for path in paths for node in ast.walk(_tree(path)))


def model_files():
    paths = [*V4.glob("*.py"), *V4.glob("amd/*.py"), *V4.glob("common/*.py")]
    return [path for path in paths if path.name not in (*_HANDED_OVER, *_FOR_VISION)]


def definition(path, name):
    (found,) = (node for node in _tree(path).body if getattr(node, "name", None) == name)
    return found


def methods(cls):
    return {node.name: node for node in cls.body if isinstance(node, ast.FunctionDef)}


def members(cls):
    """The public methods, and the attributes of the class and of its instances."""
    names = set(methods(cls))
    for statement in cls.body:
        for node in ast.walk(statement):
            if isinstance(getattr(node, "ctx", None), ast.Store):
                if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                    names.add(node.attr)
                elif isinstance(node, ast.Name) and not isinstance(statement, ast.FunctionDef):
                    names.add(node.id)
    return {name for name in names if not name.startswith("_")}


@functools.cache
def asked_of_inner_models():
    """The names that runners, drafters and loaders look up on some model's `model`."""
    lookup = re.compile(r'(?:model\.model|inner|decoder)(?:\.|,\s*")(\w+)')
    paths = [path for pattern in _CALLERS for path in VLLM.glob(pattern)]
    return {name for path in paths for name in lookup.findall(path.read_text())}


def _lookups(paths):
    """The owner's text and the name, for each `owner.name`, `getattr` and `owner.get("name")`."""
    for node in _nodes(paths):
        match node:
            case ast.Attribute(value=owner, attr=name, ctx=ast.Load()):
                yield ast.unparse(owner), name
            case (
                ast.Call(func=ast.Name("getattr" | "hasattr"), args=[owner, ast.Constant(name), *_])
                | ast.Call(func=ast.Attribute(owner, "get"), args=[ast.Constant(name), *_])
            ):
                yield ast.unparse(owner), name


def config_fields(paths, other_owners=()):
    """Of the checkpoint's config, or of any part of the engine's."""
    return {
        name
        for owner, name in _lookups(paths)
        if owner.endswith(("config", "cfg")) or owner in other_owners
    }


def variables():
    """Those that the classes read themselves, or through a method of `rocm_aiter_ops`."""
    switches = definition(VLLM / "_aiter_ops.py", "rocm_aiter_ops")
    sources = {name: ast.unparse(node) for name, node in methods(switches).items()}
    for node in switches.body:
        if isinstance(node, ast.Assign):
            sources[ast.unparse(node.targets[0])] = ast.unparse(node.value)
    lookups = set(_lookups(model_files()))
    found = {name for owner, name in lookups if owner == "envs"}
    waiting, seen = {name for owner, name in lookups if owner == "rocm_aiter_ops"}, set()
    while waiting:
        seen.add(name := waiting.pop())
        text = sources.get(name, "")
        found.update(re.findall(r"envs\.(VLLM_\w+)", text))
        waiting.update(set(re.findall(r"(?:cls|rocm_aiter_ops)\.(\w+)", text)) - seen)
    return found
