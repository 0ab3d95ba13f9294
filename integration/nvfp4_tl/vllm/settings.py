"""The user's settings, as in --additional-config '{"nvfp4_tl": {"activations": "a16"}}'."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Self

from nvfp4_linear.backends import check_settings
from nvfp4_linear.checkpoint.config import QUANT_METHOD
from nvfp4_linear.errors import NVFP4Error


@dataclass(frozen=True)
class Settings:
    activations: str = "auto"
    backend: str = "auto"
    quantize_lm_head: bool = False

    @classmethod
    def read(cls, additional_config: object, default_activations: str | None) -> Self:
        """Check our entry of `additional_config`. It overrides the checkpoint's default."""
        given = {}
        if isinstance(additional_config, Mapping):
            given = additional_config.get(QUANT_METHOD, {})
        known = [field.name for field in fields(cls)]
        if not isinstance(given, Mapping) or not set(given) <= set(known):
            raise NVFP4Error(
                f"--additional-config: {QUANT_METHOD} is {given!r}; expected an object with no "
                f"keys but {', '.join(known)}. Correct it, or leave it out."
            )
        settings = cls(**{"activations": default_activations or "auto", **given})
        try:
            check_settings(settings.backend, settings.activations)
            if not isinstance(value := settings.quantize_lm_head, bool):
                raise NVFP4Error(f"quantize_lm_head={value!r} is neither true nor false.")
        except NVFP4Error as error:
            raise NVFP4Error(
                f"{error} Set it under {QUANT_METHOD} in --additional-config."
            ) from None
        return settings
