"""What the vLLM and SGLang plugins share."""
