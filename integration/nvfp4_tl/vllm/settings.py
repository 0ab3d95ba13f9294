"""The user's settings, as in --additional-config '{"nvfp4_tl": {"activations": "a16"}}'."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Self

from nvfp4_linear.backends import check_settings
from nvfp4_linear.checkpoint.config import QUANT_METHOD
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.precision import settle


@dataclass(frozen=True)
class Settings:
    activations: str = "auto"
    backend: str = "auto"
    quantize_lm_head: bool = False
    head: str = "full"
    fuse: bool = True

    @property
    def has_shortlist(self) -> bool:
        return self.head == "shortlist"

    @property
    def head_setting(self) -> str | None:
        """The name of the one that asks for something of the output head."""
        if self.has_shortlist:
            return "head"
        return "quantize_lm_head" if self.quantize_lm_head else None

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
            for name in "quantize_lm_head", "fuse":
                if not isinstance(value := getattr(settings, name), bool):
                    raise NVFP4Error(f"{name}={value!r} is neither true nor false.")
            if settings.head not in ("full", "shortlist"):
                raise NVFP4Error(
                    f"head={settings.head!r} is not available; choose full or shortlist."
                )
            if settings.has_shortlist and settings.quantize_lm_head:
                raise NVFP4Error("A shortlist needs the 16-bit head that quantize_lm_head drops.")
        except NVFP4Error as error:
            raise NVFP4Error(
                f"{error} Set it under {QUANT_METHOD} in --additional-config."
            ) from None
        return replace(settings, activations=settle(settings.activations, default_activations))
