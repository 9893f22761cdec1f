"""What V4's three model classes have in common."""

from vllm_dsv4_rocm.compat.vllm_names import DeepseekV4Attention, deepseek_v4
from vllm_dsv4_rocm.models.served import ServedModel


class ServedV4(ServedModel):
    stock_package, stock_attention = deepseek_v4, DeepseekV4Attention
    # vLLM applies these to the quantisation config before it constructs either class.
    packed_modules_mapping = deepseek_v4.DeepseekV4ForCausalLM.packed_modules_mapping
