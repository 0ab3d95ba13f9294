"""NVFP4 for serving engines. vLLM finds `register` through the `vllm.general_plugins` group."""

import logging
from collections.abc import Mapping
from typing import Any, NoReturn

from nvfp4_tl.vllm_internals import UnsupportedVLLMError, check_release, find, unsupported

_METHOD = "nvfp4_tl"


def register() -> None:
    """Make `nvfp4_tl` a quantization method of vLLM.

    Every vLLM process calls this, so it never raises. Where the plugin cannot work, only a model
    that asks for it fails.
    """
    try:
        find("register_quantization_config")(_METHOD)(_config_class())
    except Exception as error:
        logging.getLogger("vllm.nvfp4_tl").warning("nvfp4_tl is not available: %s", error)


def _config_class() -> type:
    try:
        check_release()
        from nvfp4_tl.vllm.config import NVFP4Config
    except UnsupportedVLLMError as error:
        return _refusing_config(error)
    except Exception as error:  # another vLLM brings another torch and transformers too
        return _refusing_config(unsupported(f"The plugin failed to load: {error!r}."))
    return NVFP4Config


def _refusing_config(reason: UnsupportedVLLMError) -> type:
    """Stands in for ours. Releases differ in the arguments that they pass."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise ValueError(str(reason)) from reason.__cause__  # as vLLM refuses a setting

    def override(hf_quant_cfg: Mapping[str, Any], user_quant: Any, *_: Any, **__: Any) -> None:
        """vLLM asks every method about every quantized checkpoint."""
        if _METHOD in (user_quant, hf_quant_cfg.get("quant_method")):
            refuse()

    members: dict[str, Any] = {
        "get_name": lambda: _METHOD,
        "override_quantization_method": override,
    }
    members |= dict.fromkeys(["__new__", "from_config", "get_config_filenames"], refuse)
    static = {name: staticmethod(member) for name, member in members.items()}
    return type("RefusingConfig", (find("QuantizationConfig"),), static)
