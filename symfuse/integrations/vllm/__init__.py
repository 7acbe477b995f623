"""The vLLM plugin, which `SYMFUSE_VLLM=1` turns on."""
