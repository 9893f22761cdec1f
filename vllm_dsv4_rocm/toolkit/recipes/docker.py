"""The same deployment in our image: its variables, files, caches and network."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from vllm_dsv4_rocm.checkpoint import locate
from vllm_dsv4_rocm.toolkit.recipes import access, named
from vllm_dsv4_rocm.toolkit.recipes.deploy import IMAGE, Command, Deployment
from vllm_dsv4_rocm.toolkit.recipes.flags import Flags
from vllm_dsv4_rocm.toolkit.recipes.placeholders import uses_ray
from vllm_dsv4_rocm.toolkit.recipes.recipe import Recipe

RDMA_DEVICES = "/dev/infiniband"

_PREFIXES = (
    *("VLLM_", "HF_", "HUGGING_FACE_", "HUGGINGFACE_", "TRANSFORMERS_", "SAFETENSORS_"),
    *("HIP_", "HIPBLASLT_", "HSA_", "ROCR_", "ROCBLAS_", "ROCPROFILER_", "AITER_", "GPU_"),
    *("TRITON_", "TORCH_", "TORCHINDUCTOR_", "PYTORCH_", "OMP_", "OTEL_", "RAY_", "LMCACHE_"),
    *("NCCL_", "RCCL_", "GLOO_", "UCX_", "NIXL_", "NVSHMEM_", "ROCSHMEM_", "MORI_"),
    *("AWS_", "S3_", "AZURE_", "RUNAI_", "GOOGLE_APPLICATION_CREDENTIALS"),
    *("CUDA_VISIBLE_DEVICES", "DO_NOT_TRACK", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"),
    *("AMD_", "DEBUG_CLR_", "DEBUG_HIP_", "FLYDSL_", "MIOPEN_", "MOONCAKE_", "TOKENIZERS_"),
    *("PYTHONHASHSEED", "PROMETHEUS_", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "ALL_PROXY"),
)
# These name the host's own toolchain, and the image has another.
HOST_ONLY = (
    *("HIP_PATH", "HIP_CLANG_PATH", "HIP_DEVICE_LIB_PATH", "HSA_PATH", "TRITON_PTXAS_PATH"),
    *("PYTHONPATH", "LD_PRELOAD", "LD_LIBRARY_PATH"),
)
# The variables that move a cache. The first three have a default that is mounted otherwise.
_CACHES = (
    *("HF_HOME", "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TRITON_HOME", "HF_HUB_CACHE"),
    *("HUGGINGFACE_HUB_CACHE", "HF_XET_CACHE", "TORCHINDUCTOR_CACHE_DIR", "AITER_JIT_DIR"),
)
_IMAGES_FOLDERS = re.compile(
    r"/(|bin|sbin|etc|opt|var|root|home|lib(64)?|usr(/local)?(/(bin|lib|lib64|share))?|opt/rocm[^/]*)"
)
"""A mount of one of these would hide the image's own."""
_KERNELS_FOLDERS = ("/dev", "/proc", "/sys")


class _Mount(NamedTuple):
    source: Path
    target: Path
    writable: bool = False

    def options(self) -> list[str]:
        if self.writable and ":" not in f"{self.source}{self.target}":
            return ["-v", f"{self.source}:{self.target}"]  # Only this form creates a folder.
        # Docker reads this option as CSV.
        ends = (f"src={self.source}", f"dst={self.target}")
        quoted = ('"{}"'.format(end.replace('"', '""')) for end in ends)
        return ["--mount", ",".join(("type=bind", *quoted, *["readonly"] * (not self.writable)))]


def _absolute(path: str | Path) -> Path:
    """With no `..`, and with its links kept."""
    return Path(os.path.normpath(Path(path).absolute()))


def _in_place(path: str | Path, writable: bool = False) -> Iterator[_Mount]:
    """A path under its own name, and what its files link to, as a hub snapshot's do to `blobs`."""
    target = _absolute(path)
    yield _Mount(target.resolve(), target, writable)
    for entry in sorted(target.iterdir()) if target.is_dir() and not writable else ():
        name = entry
        while entry.is_symlink() and entry.exists():
            link = entry.readlink()
            entry, name = entry.parent / link, _absolute(name.parent / link)
            # Any other folder might hide one of the image's own, or show more than is needed.
            if name.parent.name == "blobs":
                yield _Mount(entry.parent.resolve(), name.parent)
            elif not name.is_relative_to(target):
                yield _Mount(entry.resolve(), name)
                break


def _variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in sorted(environment.items())
        if name.upper().startswith(_PREFIXES) and name not in HOST_ONLY
    }


def _caches(environment: Mapping[str, str]) -> Iterator[_Mount]:
    """Downloads, compiled kernels and tuned tiles outlive the container."""
    home = Path(environment.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    defaults = {
        "HF_HOME": (home / "huggingface", ".cache/huggingface"),
        "VLLM_CACHE_ROOT": (home / "vllm", ".cache/vllm"),
        "TRITON_CACHE_DIR": (Path.home() / ".triton/cache", ".triton/cache"),
    }
    for name in _CACHES:
        if environment.get(name):
            yield from _in_place(environment[name], writable=True)
        elif name in defaults:
            yield _Mount(defaults[name][0], Path("/root", defaults[name][1]), writable=True)


def _obstacle(path: named.NamedPath) -> str | None:
    """Why a container cannot be given it."""
    target = _absolute(path.path)
    if _IMAGES_FOLDERS.fullmatch(str(target)):
        return "its folder would hide the image's own"
    if path.is_written and target == Path.home():
        return "it would open your whole home folder to writing"
    return None


def _named_paths(values: Iterable[named.Value]) -> tuple[list[named.NamedPath], list[str]]:
    """Those to mount, and the settings whose paths cannot be."""
    found, left_out = [], []
    for path in (path for value in values for path in named.paths(value)):
        if why := _obstacle(path):
            left_out.append(f"the path in {path.setting}: {why}")
        elif not any(map(_absolute(path.path).is_relative_to, _KERNELS_FOLDERS)):
            found.append(path)
    return found, left_out


def _network(
    flags: Flags, recipe: Recipe, has_rdma: bool, names_the_host: bool
) -> tuple[list[str], list[str]]:
    """Docker's options, and the server's flags."""
    args, is_local = flags.args, access.stays_local(flags)
    has_peers = args.nnodes > 1 or args.data_parallel_address or args.kv_transfer_config
    if recipe.host_network or has_peers or uses_ray(args):
        rdma = [f"--device={RDMA_DEVICES}"] * has_rdma
        options = ["--network=host", *rdma, "--cap-add=IPC_LOCK", "--ulimit=memlock=-1"]
        return options, ["--host", access.LOOPBACK] * is_local
    if args.host or names_the_host:
        return ["--network=host"], ["--host", access.LOOPBACK] * is_local
    # The container's own loopback cannot be published, so Docker does the limiting.
    return ["-p", f"{access.LOOPBACK}:" * is_local + f"{args.port}:{args.port}"], []


def in_container(
    deployment: Deployment, recipe: Recipe, environment: Mapping[str, str], has_rdma: bool
) -> tuple[Command, list[str]]:
    """The command for the image that our Dockerfile builds, and what it could not carry."""
    model, words, args = deployment.model, deployment.words, deployment.flags.args
    variables = _variables(environment)
    others = {name: value for name, value in variables.items() if name not in _CACHES}
    values = list(named.values(deployment.flags, others))
    paths, left_out = _named_paths(values)
    read = [each.path for each in paths if not each.is_written]
    written = [each.path for each in paths if each.is_written]
    if hosts := [name for name in HOST_ONLY if environment.get(name)]:
        left_out.append(f"{', '.join(hosts)}: the image has programs and libraries of its own")
    if "--config" in words:
        index = words.index("--config") + 1
        words[index] = str(_absolute(words[index]))
        read.append(words[index])
    if folder := locate.folder(model):
        model = str(folder.resolve())
        read.append(model)
        if model != deployment.model and not args.served_model_name:
            words += [f"--served-model-name={deployment.model}"]  # Clients ask for it by that name.
    mounts = [mount for path in read for mount in _in_place(path)]
    mounts += [mount for path in written for mount in _in_place(path, writable=True)]
    mounts += _caches(environment)

    options = [] if recipe.on_cpu else ["--device=/dev/kfd", "--device=/dev/dri"]
    options += ["--security-opt", "seccomp=unconfined", "--group-add", "video", "--ipc=host"]
    names_the_host = any(map(named.needs_hosts_network, values))
    network, address = _network(deployment.flags, recipe, has_rdma, names_the_host)
    options += network
    for mount in {mount.target: mount for mount in mounts}.values():
        options += mount.options()
    caches = [variables[name] for name in _CACHES if variables.get(name)]
    if not all(Path(path).is_absolute() for path in (*read, *written, *caches)):
        options += ["--workdir", str(Path.cwd())]
    for name, value in deployment.env.items():
        options += ["-e", f"{name}={value}"]
    # Given only a name, Docker copies the value from its own environment, so no secret is shown.
    options += [word for name in variables if name not in deployment.env for word in ("-e", name)]
    return Command({}, ["docker", "run", *options, IMAGE, model, *words, *address]), left_out
