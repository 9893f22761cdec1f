"""tools/vllm_diff.py, on two made-up releases."""

import textwrap

from tools import vllm_diff

OLD = {
    "vllm/__init__.py": "",
    "vllm/envs.py": "environment_variables: dict = {'VLLM_OLD': None}",
    "vllm/config/__init__.py": "from .cache import CacheConfig",
    "vllm/config/cache.py": """
        class CacheConfig:
            block_size: int = 16
            def used(self): return 1
            def unused(self): return 1
    """,
    "vllm/sampler.py": """
        def patched(): ...
        def reworded():
            'Before.'
    """,
    "docker/Dockerfile.rocm_base": "ARG TORCH_VERSION=1",
    "docker/Dockerfile.rocm": "FROM base AS runtime\nENV IPC=1\nFROM base AS test",
    "requirements/test/rocm.txt": "transformers==1\nunrelated==1",
}
NEW = OLD | {
    "vllm/envs.py": "environment_variables: dict = {'VLLM_NEW': None}",
    "vllm/config/cache.py": """
        class CacheConfig:
            block_size: int = 16
            token: str = ''
            'A shared secret.'
            def used(self): return 2
            def unused(self): return 3
    """,
    "vllm/sampler.py": """
        def reworded():
            'After.'
    """,
    "docker/Dockerfile.rocm": "FROM base AS runtime\nFROM base AS test\nENV IPC=1",
    "requirements/test/rocm.txt": "transformers==2\nunrelated==2",
}
OURS = """
    from vllm import sampler
    from vllm.config import CacheConfig

    replace(sampler, "patched", sampler.reworded)
    CacheConfig().used()
"""


def written(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    return folder


def test_it_shows_what_concerns_us_and_nothing_else(tmp_path):
    old, new = (vllm_diff.Release(written(tmp_path / n, f)) for n, f in (("a", OLD), ("b", NEW)))
    report = vllm_diff.report(old, new, [written(tmp_path / "ours", {"patches.py": OURS})])
    assert {title: [line.strip() for line in lines] for title, lines in report.items()} == {
        "Names that we use": [
            "CHANGED vllm.config.CacheConfig.used",
            "def used(self):",
            "-    return 1",
            "+    return 2",
            "ADDED to vllm.config.CacheConfig: token",
            "GONE vllm.sampler.patched, which patches.py uses",
        ],
        "New options": ["CacheConfig.token: A shared secret."],
        "Removed options": [],
        "New variables": ["VLLM_NEW"],
        "Removed variables": ["VLLM_OLD"],
        "The ROCm image": [
            "-runtime: ENV IPC=1",
            "-transformers==1",
            "+test: ENV IPC=1",
            "+transformers==2",
        ],
    }
