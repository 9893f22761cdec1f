"""Show what a new vLLM changes for this project. It parses both releases, and imports neither.

OLD and NEW are folders that hold a `vllm` package. Unpacked source distributions are best, since
only they have the ROCm image's pins. The exit status is 1 if a name that we use is gone.
"""

import argparse
import ast
import difflib
import functools
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]
_OURS = ("vllm_dsv4_rocm", "emulator")
_OPTION_FILES = (
    "config/*.py",
    "entrypoints/**/cli_args.py",
    # The options of the cache managers and the scheduler say what a model's caches must bear.
    "v1/core/**/*.py",
    "v1/kv_cache_interface.py",
)
_OPTION_CLASSES = ("Config", "Args", "Params", "Spec")
_IMAGE_FILES = ("docker/Dockerfile.rocm_base", "docker/Dockerfile.rocm")
_TEST_PINS = "requirements/test/rocm.txt"
_MAX_WIDTH = 600


@functools.cache
def _parsed(path: Path) -> ast.Module:
    return ast.parse(path.read_text())


def _is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _bound(body: Iterable[ast.stmt]) -> Iterator[tuple[str, ast.stmt]]:
    """Each name that a module or class binds, and the statement that does so."""
    for node in body:
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name, node
            case ast.Assign([ast.Name(name), *_]) | ast.AnnAssign(ast.Name(name)):
                yield name, node
            case ast.Import(aliases) | ast.ImportFrom(names=aliases):
                yield from ((alias.asname or alias.name, node) for alias in aliases)
            case ast.If() | ast.Try():
                yield from _bound([*node.body, *node.orelse])


class Release:
    def __init__(self, root: Path) -> None:
        self.root = root

    def _file(self, module: str) -> Path | None:
        stem = self.root.joinpath(*module.split("."))
        return next(filter(Path.is_file, (stem / "__init__.py", stem.with_suffix(".py"))), None)

    def find(self, name: str) -> tuple[str, ast.AST | None]:
        """The start of a dotted name up to the first thing that is no module, and its statement."""
        module, *rest = name.split(".")
        while rest and self._file(f"{module}.{rest[0]}"):
            module += f".{rest.pop(0)}"
        file = self._file(module)
        assert file is not None
        if not rest:
            return module, ast.Pass()
        name = f"{module}.{rest[0]}"
        node = dict(_bound(_parsed(file).body)).get(rest[0])
        if not isinstance(node, ast.ImportFrom):
            return name, node
        package = module.split(".")[: len(file.relative_to(self.root).parts) - node.level]
        source = ".".join([*(package if node.level else ()), *filter(None, [node.module])])
        original = next(a.name for a in node.names if (a.asname or a.name) == rest[0])
        is_vllms = source.partition(".")[0] == "vllm" and f"{source}.{original}" != name
        return name, self.find(f"{source}.{original}")[1] if is_vllms else ast.Pass()

    def options(self) -> dict[str, str]:
        """Each field of a config class, with the text that describes it."""
        found = {}
        for file in (file for each in _OPTION_FILES for file in self.root.glob(f"vllm/{each}")):
            for owner, cls in _classes(_parsed(file)):
                if not cls.name.endswith(_OPTION_CLASSES):
                    continue
                for field, after in zip(cls.body, [*cls.body[1:], ast.Pass()], strict=True):
                    if isinstance(field, ast.AnnAssign):
                        about = ast.literal_eval(after.value) if _is_docstring(after) else ""
                        found[f"{owner}.{ast.unparse(field.target)}"] = " ".join(about.split())
        return found

    def variables(self) -> set[str]:
        table = self.find("vllm.envs.environment_variables")[1]
        return {key.value for key in table.value.keys if isinstance(key, ast.Constant)}

    def image(self) -> list[str]:
        """The ARG and ENV lines of the ROCm image under their stages, and the pins that we copy."""
        lines = []
        for name in _IMAGE_FILES:
            text, stage = (self.root / name).read_text().replace("\\\n", " "), name
            for line in re.findall(r"(?m)^(?:FROM|ARG|ENV) .*", text):
                if line.startswith("FROM"):
                    stage = line.split()[-1]
                elif "=" in line:
                    lines.append(f"{stage}: {' '.join(line.split())}")
        copied = re.findall(r"(?m)^([\w-]+)==", (_ROOT / "tools/image-versions.txt").read_text())
        pins = (self.root / _TEST_PINS).read_text().splitlines()
        return lines + [pin for pin in pins if pin.partition("==")[0] in copied]


def _classes(
    owner: ast.Module | ast.ClassDef, prefix: str = ""
) -> Iterator[tuple[str, ast.ClassDef]]:
    for node in owner.body:
        if isinstance(node, ast.ClassDef):
            yield prefix + node.name, node
            yield from _classes(node, f"{prefix}{node.name}.")


def _uses(tree: ast.Module) -> Iterator[str]:
    """The dotted names of vLLM that a file imports, reads from a module, or patches by a string."""
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "vllm":
            imported |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    yield from imported.values()
    for node in ast.walk(tree):
        match node:
            case (
                ast.Attribute(ast.Name(owner), name)
                | ast.Call(args=[ast.Name(owner), ast.Constant(str(name)), *_])
            ) if owner in imported:
                yield f"{imported[owner]}.{name}"
            case ast.Constant(str(text)) if re.fullmatch(r"vllm(\.\w+){2,}", text):
                yield text


def _code(node: ast.AST) -> list[str]:
    """Without comments and docstrings, whose changes break nothing."""
    bare = ast.parse(ast.unparse(node))
    for each in ast.walk(bare):
        if isinstance(body := getattr(each, "body", None), list):
            each.body = [line for line in body if not _is_docstring(line)] or [ast.Pass()]
    return ast.unparse(bare).splitlines()


def _diff(old: list[str], new: list[str], context: int) -> list[str]:
    lines = list(difflib.unified_diff(old, new, n=context, lineterm=""))[2:]
    # A table such as vLLM's variables is one line once it is parsed.
    return [f"    {line[:_MAX_WIDTH]}" for line in lines if not line.startswith("@@")]


def _changes(name: str, old: ast.AST, new: ast.AST, words: set[str]) -> Iterator[str]:
    """Of a class, only the members that our source names get their diff."""
    if not (isinstance(old, ast.ClassDef) and isinstance(new, ast.ClassDef)):
        if lines := _diff(_code(old), _code(new), context=1):
            yield from (f"CHANGED {name}", *lines)
        return
    if (bases := [*map(ast.unparse, new.bases)]) != [*map(ast.unparse, old.bases)]:
        yield f"CHANGED {name} now derives from {', '.join(bases)}"
    before, after = dict(_bound(old.body)), dict(_bound(new.body))
    for member in sorted(before.keys() & words):
        if member in after:
            yield from _changes(f"{name}.{member}", before[member], after[member], words)
        else:
            yield f"REMOVED {name}.{member}"
    if added := sorted(after.keys() - before.keys()):
        yield f"ADDED to {name}: {', '.join(added)}"


def _names(old: Release, new: Release, sources: Iterable[Path]) -> Iterator[str]:
    files = sorted(file for folder in sources for file in folder.rglob("*.py"))
    words = {word for file in files for word in re.findall(r"\w+", file.read_text())}
    users: dict[str, Path] = {}
    for file in files:
        for use in _uses(_parsed(file)):
            users.setdefault(max(old.find(use)[0], new.find(use)[0], key=len), file)
    for name, file in sorted(users.items()):
        before, after = old.find(name)[1], new.find(name)[1]
        if before is not None and after is None:
            yield f"GONE {name}, which {file.name} uses"
        elif before is not None and after is not None:
            yield from _changes(name, before, after, words)


def report(old: Release, new: Release, sources: Iterable[Path]) -> dict[str, list[str]]:
    before, after = old.options(), new.options()
    sections = {
        "Names that we use": list(_names(old, new, sources)),
        "New options": [f"{name}: {after[name]}" for name in after if name not in before],
        "Removed options": [name for name in before if name not in after],
        "New variables": sorted(new.variables() - old.variables()),
        "Removed variables": sorted(old.variables() - new.variables()),
    }
    if all((release.root / _TEST_PINS).is_file() for release in (old, new)):
        return sections | {"The ROCm image": _diff(old.image(), new.image(), context=0)}
    return sections | {"The ROCm image": ["Not compared: that needs two source distributions."]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("old", "new"):
        parser.add_argument(name, metavar=name.upper(), type=Path)
    args = parser.parse_args()
    for folder in (args.old, args.new):
        if not (folder / "vllm/envs.py").is_file():
            parser.error(f"{folder} holds no vllm package")
    sections = report(Release(args.old), Release(args.new), [_ROOT / name for name in _OURS])
    for title, lines in sections.items():
        print(f"## {title}", *(lines or ["None."]), "", sep="\n")
    return int(any(line.startswith("GONE") for line in sections["Names that we use"]))


if __name__ == "__main__":
    sys.exit(main())
