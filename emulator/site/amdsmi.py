"""A stand-in for the queries that vLLM's `RocmPlatform` makes of AMD's management library."""

import enum

import rocm_on_cpu

_XGMI = 2


class AmdSmiException(Exception):
    pass


class AmdSmiMemoryType(enum.Enum):
    VRAM = 0


def amdsmi_init() -> None:
    """There is no library to start."""


def amdsmi_shut_down() -> None:
    """There is no library to stop."""


def amdsmi_get_processor_handles() -> list[int]:
    return list(range(rocm_on_cpu.GPUS))


def amdsmi_get_gpu_asic_info(handle: int) -> dict[str, str]:
    return {
        "target_graphics_version": rocm_on_cpu.architecture(),
        "device_id": "0x0",
        "market_name": rocm_on_cpu.gpu_name(),
    }


def amdsmi_get_gpu_device_uuid(handle: int) -> str:
    return f"emulated-{handle}"


def amdsmi_get_gpu_memory_total(handle: int, kind: AmdSmiMemoryType) -> int:
    return rocm_on_cpu.MEMORY_BYTES


def amdsmi_topo_get_link_type(source: int, destination: int) -> dict[str, int]:
    return {"hops": 1, "type": _XGMI}


def amdsmi_topo_get_numa_node_number(handle: int) -> int:
    return 0
