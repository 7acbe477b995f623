"""symfuse behind other interfaces: torch.distributed, torch.compile, vLLM, SGLang and AITER."""
