import torch.distributed as dist

GROUP = None


def shmem_torch_process_group_init(group_name):
    global GROUP
    GROUP = dist.distributed_c10d._resolve_process_group(group_name)
    # MoRI names the sender by its global rank, so a later pipeline stage fails here.
    dist.broadcast_object_list([None], src=0, group=GROUP)
