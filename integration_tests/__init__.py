"""Tests against vLLM, SGLang and PyTorch's own suite. scripts/test-integrations runs them."""
