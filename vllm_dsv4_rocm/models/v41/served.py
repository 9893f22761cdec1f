"""What V4.1's two model classes have in common."""

from typing import Any

from vllm.config import VllmConfig

from vllm_dsv4_rocm.compat import vllm_v41
from vllm_dsv4_rocm.models.served import ServedModel


class ServedV41(ServedModel):
    stock_package = vllm_v41.deepseek_v41
    stock_attention = vllm_v41.DeepseekV4Attention

    def __new__(cls, *, vllm_config: VllmConfig, prefix: str = "") -> Any:
        with vllm_v41.without_images(vllm_config.model_config):
            return super().__new__(cls, vllm_config=vllm_config, prefix=prefix)
