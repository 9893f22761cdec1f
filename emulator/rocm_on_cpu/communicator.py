"""vLLM's GPU communicator, which chooses the all-to-all manager, with gloo in RCCL's place."""

from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

from rocm_on_cpu import hip
from vllm_dsv4_rocm.cpu.communicator import GlooCommunicator


class HostCommunicator(CudaCommunicator):
    """Each collective is one launch, so graphs replay it."""

    all_reduce = hip.kernel(DeviceCommunicatorBase.all_reduce)
    all_gather = hip.kernel(DeviceCommunicatorBase.all_gather)
    reduce_scatter = hip.kernel(DeviceCommunicatorBase.reduce_scatter)
    all_gatherv = hip.kernel(GlooCommunicator.all_gatherv)
    reduce_scatterv = hip.kernel(GlooCommunicator.reduce_scatterv)
    reduce_scatterv_into_output = DeviceCommunicatorBase.reduce_scatterv_into_output
