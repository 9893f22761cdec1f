"""The base of the classes in vLLM's registry: hand over or start, build, and then load."""

from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, ClassVar

from vllm.config import VllmConfig

from vllm_dsv4_rocm.checkpoint import generations, schema
from vllm_dsv4_rocm.compat import vllm_nixl
from vllm_dsv4_rocm.models import handover, loading, startup, warm_up
from vllm_dsv4_rocm.models.layers.base import Model


class ServedModel(Model):
    part: ClassVar[str]
    """Its key among the generation's `parts`."""
    stock_package: ClassVar[ModuleType]
    stock_attention: ClassVar[type]
    """The layer by which a target of that package is known."""
    stock: ClassVar[str]
    """The name there of vLLM's own class, to which it yields when it must."""

    def __new__(cls, *, vllm_config: VllmConfig, prefix: str = "") -> Any:
        vllm_nixl.compare_cache_formats(vllm_config)
        if (reason := handover.reason(vllm_config, cls.stock_attention)) is None:
            return super().__new__(cls)
        stock, is_derived = getattr(cls.stock_package, cls.stock), "stock" not in vars(cls)
        return handover.build(stock, is_derived, reason, vllm_config, prefix)

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        configure = startup.configure_engine if self.part == "target" else startup.configure_draft
        self.spec, self.runtime = configure(vllm_config)
        self.build(vllm_config, prefix, None)
        warm_up.schedule(vllm_config, self)
        self.loader = loading.Loader(
            self, vllm_config, self.spec, self.runtime, self.stored_tensors, self.locate
        )

    def stored_tensors(self) -> schema.Schema:
        return generations.schema(self.spec, self.part)

    def locate(self, name: str) -> str:
        """From a tensor's released name to the path of its module."""
        raise NotImplementedError

    def starting_update(self) -> AbstractContextManager[None]:
        return self.loader.starting_update()

    def process_weights_after_loading(self) -> None:
        self.loader.finish()
