"""The platform that vLLM would use without the plugin. The plugin's classes extend its own."""

from typing import Any

from vllm.platforms import builtin_platform_plugins
from vllm.utils.import_utils import resolve_obj_by_qualname

_detected = filter(None, (detect() for detect in builtin_platform_plugins.values()))
BuiltinPlatform: Any = resolve_obj_by_qualname(next(_detected, "vllm.platforms.cpu.CpuPlatform"))
