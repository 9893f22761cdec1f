import torch

GROUP = None


def shmem_torch_process_group_init(name):
    global GROUP
    GROUP = torch._C._distributed_c10d._resolve_process_group(name)
