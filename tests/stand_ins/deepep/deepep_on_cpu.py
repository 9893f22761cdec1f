"""A test-only vLLM plugin that lets the CPU engine reach vLLM's real DeepEP classes."""

import dataclasses


def install():
    from vllm.platforms import current_platform

    if current_platform.is_rocm():
        return
    from vllm.distributed.device_communicators import all2all
    from vllm.model_executor.layers.fused_moe import all2all_utils
    from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ht, deepep_ll

    from dsv4_kernels.device import detect
    from vllm_dsv4_rocm.cpu.communicator import GlooCommunicator
    from vllm_dsv4_rocm.models import startup

    # vLLM imports these only on a GPU platform.
    all2all_utils.DeepEPHTPrepareAndFinalize = deepep_ht.DeepEPHTPrepareAndFinalize
    all2all_utils.DeepEPLLPrepareAndFinalize = deepep_ll.DeepEPLLPrepareAndFinalize
    all2all_utils.DEEPEP_QUANT_BLOCK_SHAPE = deepep_ll.DEEPEP_QUANT_BLOCK_SHAPE
    startup.detect = lambda device: dataclasses.replace(
        detect(device), name="gfx942", fnuz_window=True
    )
    managers = {
        "deepep_high_throughput": all2all.DeepEPHTAll2AllManager,
        "deepep_low_latency": all2all.DeepEPLLAll2AllManager,
    }
    construct = GlooCommunicator.__init__

    def with_deepep(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        if self.use_all2all and self.all2all_backend in managers:
            self.all2all_manager = managers[self.all2all_backend](self.cpu_group)

    GlooCommunicator.__init__ = with_deepep
