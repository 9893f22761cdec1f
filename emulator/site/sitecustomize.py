"""Python imports this at start-up, so every worker has the emulated GPU before it has vLLM."""

from rocm_on_cpu import machine

machine.install()
