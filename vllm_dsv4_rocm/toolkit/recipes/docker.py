"""The same deployment in our image: its variables, files, caches and network."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from vllm_dsv4_rocm.checkpoint import locate
from vllm_dsv4_rocm.toolkit.recipes import access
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
)
# These name the host's own toolchain, and the image has another.
_HOST_ONLY = ("HIP_PATH", "HIP_CLANG_PATH", "HIP_DEVICE_LIB_PATH", "HSA_PATH", "TRITON_PTXAS_PATH")
# The variables that move a cache. The first three have a default that is mounted otherwise.
_CACHES = (
    *("HF_HOME", "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TRITON_HOME", "HF_HUB_CACHE"),
    *("HUGGINGFACE_HUB_CACHE", "HF_XET_CACHE", "TORCHINDUCTOR_CACHE_DIR", "AITER_JIT_DIR"),
)
_PATH_FLAGS = (
    *("tokenizer", "hf_config_path", "generation_config", "chat_template"),
    *("ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "allowed_local_media_path"),
    *("tool_parser_plugin", "reasoning_parser_plugin"),
)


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
        if name.upper().startswith(_PREFIXES) and name not in _HOST_ONLY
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


def _exists(text: Any) -> bool:
    """Most of these settings also take a hub id, a keyword or a whole template."""
    return isinstance(text, str) and text.strip("/.") != "" and os.path.exists(text)  # noqa: PTH110


def _named_paths(flags: Flags, variables: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """What the server will read, and the folders that it will write in."""
    args = flags.args
    read = [getattr(args, name) for name in _PATH_FLAGS]
    read += [flags.value("spec_model"), *(module.path for module in args.lora_modules or ())]
    read += [value for name, value in variables.items() if name not in _CACHES and "/" in value]
    written = [args.download_dir, args.uds and str(Path(args.uds).parent)]
    return list(filter(_exists, read)), list(filter(None, written))


def _network(flags: Flags, recipe: Recipe, has_rdma: bool) -> tuple[list[str], list[str]]:
    """Docker's options, and the server's flags."""
    args, is_local = flags.args, access.stays_local(flags)
    has_peers = args.nnodes > 1 or args.data_parallel_address or args.kv_transfer_config
    if recipe.host_network or has_peers or uses_ray(args):
        rdma = [f"--device={RDMA_DEVICES}"] * has_rdma
        options = ["--network=host", *rdma, "--cap-add=IPC_LOCK", "--ulimit=memlock=-1"]
        return options, ["--host", access.LOOPBACK] * is_local
    if args.host:
        return ["--network=host"], []  # The address is one of the host's own.
    # The container's own loopback cannot be published, so Docker does the limiting.
    return ["-p", f"{access.LOOPBACK}:" * is_local + f"{args.port}:{args.port}"], []


def in_container(
    deployment: Deployment, recipe: Recipe, environment: Mapping[str, str], has_rdma: bool
) -> Command:
    """The command for the image that our Dockerfile builds."""
    model, words, args = deployment.model, deployment.words, deployment.flags.args
    variables = _variables(environment)
    read, written = _named_paths(deployment.flags, variables)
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
    network, address = _network(deployment.flags, recipe, has_rdma)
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
    return Command({}, ["docker", "run", *options, IMAGE, model, *words, *address])
