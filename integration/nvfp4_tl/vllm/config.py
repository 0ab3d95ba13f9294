"""The quantization method that vLLM sees. It gives each of a model's layers its method.

Every vLLM process imports this file, so vLLM's layers are imported only once a model is built.
"""

from __future__ import annotations

import copy
import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
import transformers
from torch import nn

from nvfp4_linear.checkpoint.base import FP8_KV_CACHE
from nvfp4_linear.checkpoint.config import QUANT_METHOD
from nvfp4_linear.checkpoint.experts import Layout
from nvfp4_linear.checkpoint.index import Index
from nvfp4_linear.checkpoint.layer import REMEDY
from nvfp4_linear.checkpoint.policy import is_head_or_router, is_tower
from nvfp4_linear.checkpoint.scheme import UNQUANTIZED, W4A16, WHOLE, Storage
from nvfp4_linear.checkpoint.settings import model_type
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.model.key_mapping import KeyMapping
from nvfp4_linear.ops import INPUT_DTYPES
from nvfp4_tl.completeness import Account, account_for
from nvfp4_tl.vllm import logger, stream
from nvfp4_tl.vllm.claim import claimed_index
from nvfp4_tl.vllm.headers import read_headers
from nvfp4_tl.vllm.layers import Layers, Mixture
from nvfp4_tl.vllm.settings import Settings
from nvfp4_tl.vllm.sharded import is_sharded
from nvfp4_tl.vllm_internals import (
    QuantizationConfig,
    QuantizeMethodBase,
    VllmConfig,
    get_current_vllm_config,
    get_current_vllm_config_or_none,
)

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from nvfp4_tl.vllm_internals import LinearBase, ParallelLMHead, RoutedExperts, WeightsMapper

_DRAFT = "draft_model."  # comes before the names of a speculative draft's layers
_EAGLE = "eagle", "eagle3"
_GPT_OSS = "gpt_oss"
# By the starts of model types.
_COPY_THEIR_STACKS = _GPT_OSS, "inkling"  # past the loaders of their parameters
_TAKE_ONLY_STACKS = *_COPY_THEIR_STACKS, "llama4", "step3", "zaya"


class NVFP4Config(QuantizationConfig):
    """`quantization` is the checkpoint's settings, or None if it is to be quantized as it loads.

    vLLM calls `maybe_update_config` straight after the constructor, and that completes this.
    """

    index: Index
    layers: Layers
    damage: str | None  # a refusal, unless the files go unread, as with dummy weights
    account: Account | None  # if transformers can tell
    prefix: str  # that the model needs, and the files leave out
    model_type: str
    ties_head: bool

    _ignore_unexpected_suffixes = (*QuantizationConfig._ignore_unexpected_suffixes, ".prob_scale")

    def __init__(self, quantization: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.quantization = quantization
        self._has_head = self._needs_head = False
        self._first_mixture: Mixture | None = None  # of the model that is being built
        stream.install()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A worker that is spawned gets its config by pickle."""
        self.__dict__.update(state)
        stream.install()

    @classmethod
    def get_name(cls) -> str:
        """Also our only call from the Transformers backend before it sets up its compiler."""
        engine = get_current_vllm_config_or_none()
        if engine and isinstance(engine.quant_config, cls) and engine.quant_config.settings.fuse:
            from nvfp4_tl.vllm import fusion

            fusion.install(engine.compilation_config)
        return QUANT_METHOD

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return list(INPUT_DTYPES)

    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # the reference backend runs everywhere

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []  # without a quantization_config, vLLM calls the constructor with no arguments

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None, **_: Any
    ) -> str | None:
        """Claim another tool's checkpoint under our flag, which vLLM would quietly overrule."""
        if QUANT_METHOD not in (user_quant, hf_quant_cfg.get("quant_method")):
            return None
        # vLLM reads a tied model's headers before our next call, and names no file if that fails.
        folder = getattr(hf_config, "name_or_path", "")
        is_read_first = getattr(hf_config, "tie_word_embeddings", False) and folder
        if is_read_first and Path(folder).is_dir():
            read_headers(folder, None)
        return QUANT_METHOD if user_quant == QUANT_METHOD else None

    def maybe_update_config(
        self, model_name: str, hf_config: PreTrainedConfig, revision: str | None = None
    ) -> None:
        """Read the checkpoint's config and headers, once for all ranks."""
        self._read(model_name, model_name, hf_config, revision)

    def follow_loader(self, vllm_config: VllmConfig, model_config: Any) -> None:
        """Only as it builds a model does vLLM tell where the weights will really come from."""
        model, weights = model_config.model, model_config.model_weights
        if model == self._model and (weights or is_sharded(vllm_config)):
            source = None if is_sharded(vllm_config) else weights
            self._read(model, source, model_config.hf_config, model_config.revision)

    def _read(
        self, model: str, weights: str | None, hf_config: PreTrainedConfig, revision: str | None
    ) -> None:
        try:
            stored, self.damage = read_headers(weights, revision) if weights else {}, None
        except NVFP4Error as error:
            stored, self.damage = {}, str(error)
        self._model, config = model, hf_config.to_dict()
        self.index = claimed_index(config, self.quantization, stored, model, revision)
        self.damage = self.damage or next(map(str, self.index.faults.values()), None)
        self.layers = Layers(self.index)
        self.model_type = model_type(config)
        configs = hf_config, hf_config.get_text_config()
        self.ties_head = any(getattr(config, "tie_word_embeddings", False) for config in configs)
        empty = _empty_model(hf_config) if stored else None
        account = None if empty is None else account_for(self.index, KeyMapping(empty))
        # What looks missing may be there, under a name that only vLLM knows.
        self.account = None if account and account.missing and account.spare else account
        is_bare = "embed_tokens.weight" in stored and hasattr(empty, "lm_head")
        is_bare = is_bare and not any(name.startswith("model.") for name in stored)
        self.prefix = "model." if is_bare and hasattr(empty, "model") else ""

    def apply_vllm_mapper(self, hf_to_vllm_mapper: WeightsMapper) -> None:
        def rename(layer: str) -> str:  # the mapper's patterns are written for tensors
            return hf_to_vllm_mapper.map_name(f"{layer}.weight").removesuffix(".weight")

        self.layers.rename(rename)

    @staticmethod
    def get_cache_scale_mapper() -> WeightsMapper:
        """ModelOpt puts KV scales under k_proj and v_proj in any model; vLLM expects only some."""
        from nvfp4_tl.vllm_internals import WeightsMapper

        rules = {
            re.compile(r"\.[kv]_proj\.([kv])_scale$"): r".attn.\1_scale",
            re.compile(r"(?<!\.attn)\.prob_scale$"): ".attn.prob_scale",
        }
        return WeightsMapper(orig_to_new_regex=rules) | QuantizationConfig.get_cache_scale_mapper()

    @property
    def kv_cache_scheme(self) -> dict[str, Any] | None:
        """If set, vLLM takes `--kv-cache-dtype auto` to mean FP8."""
        return FP8_KV_CACHE if self.index.description.kv_cache == "FP8" else None

    def has_blocked_weights(self) -> bool:
        """If so, vLLM turns on an op that its kernels for such FP8 layers need."""
        schemes = {x.scheme for x in self.index.layers.values()} | self.index.description.schemes
        return any(WHOLE not in scheme.tile and scheme.tile[0] > 1 for scheme in schemes)

    @cached_property
    def settings(self) -> Settings:
        return Settings.read(get_current_vllm_config().additional_config, self.index.activations)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from nvfp4_tl.vllm.kv_cache import NVFP4KVCacheMethod, uses_kv_scales
        from nvfp4_tl.vllm_internals import (
            LinearBase,
            ParallelLMHead,
            RoutedExperts,
            VocabParallelEmbedding,
        )

        prefix = self._numbered_as_stored(prefix.removeprefix(_DRAFT))
        if isinstance(layer, LinearBase):
            self._refuse_incomplete(get_current_vllm_config())
            self._needs_head = bool(self.settings.head_setting) and _must_have_head()
            return self._linear_method(layer, prefix)
        if isinstance(layer, RoutedExperts):
            return self._experts_method(layer, prefix)
        if isinstance(layer, ParallelLMHead):
            return self._head_method(layer, prefix or "lm_head")  # some models give no name
        if isinstance(layer, VocabParallelEmbedding):
            return self._embedding_method(prefix)
        return NVFP4KVCacheMethod(self) if uses_kv_scales(layer) else None

    def _numbered_as_stored(self, prefix: str) -> str:
        """vLLM numbers an EAGLE draft's blocks after its target's."""
        draft = get_current_vllm_config().speculative_config
        if not (draft and draft.method in _EAGLE and draft.draft_model_config.model == self._model):
            return prefix
        first = draft.target_model_config.get_total_num_hidden_layers()

        def renumber(block: re.Match[str]) -> str:
            return str(int(block[0]) - first) if int(block[0]) >= first else block[0]

        return re.sub(r"(?<=\blayers\.)\d+", renumber, prefix, count=1)

    def _linear_method(self, layer: LinearBase, prefix: str) -> QuantizeMethodBase:
        from nvfp4_tl.vllm.fp8 import fp8_method
        from nvfp4_tl.vllm.linear import NVFP4LinearMethod
        from nvfp4_tl.vllm.stored import StoredLoader
        from nvfp4_tl.vllm_internals import UnquantizedLinearMethod

        names = self.layers.sources(prefix, self.packed_modules_mapping)
        if (scheme := self.layers.claim(names)) == UNQUANTIZED:
            return UnquantizedLinearMethod()
        if not self.index.is_nvfp4:
            return self._quantizing_method(names)
        if scheme.storage == Storage.FP8:
            return fp8_method(self.index.description, scheme, layer)
        for name in names:
            if (stated := self.index.description.in_features(name)) not in (None, layer.input_size):
                raise NVFP4Error(
                    f"config.json: quantization_config.in_features gives {name} {stated} columns, "
                    f"but the model gives it {layer.input_size}. {REMEDY}"
                )
        return NVFP4LinearMethod(StoredLoader(), names, self.settings)

    def _quantizing_method(self, names: list[str]) -> QuantizeMethodBase:
        """For a layer that the checkpoint has in floats. A rank's saved state has it quantized."""
        from nvfp4_tl.vllm.at_load import QuantizingLoader
        from nvfp4_tl.vllm.linear import NVFP4LinearMethod
        from nvfp4_tl.vllm.stored import StoredLoader

        loader = StoredLoader() if is_sharded(get_current_vllm_config()) else QuantizingLoader()
        return NVFP4LinearMethod(loader, names, self.settings)

    def _experts_method(self, layer: RoutedExperts, prefix: str) -> QuantizeMethodBase | None:
        from nvfp4_tl.vllm.experts.at_load import QuantizingExpertLoader
        from nvfp4_tl.vllm.experts.exchange import ExchangingExpertsMethod
        from nvfp4_tl.vllm.experts.lora import AdaptableExpertsMethod, is_lora_target
        from nvfp4_tl.vllm.experts.method import NVFP4ExpertsMethod
        from nvfp4_tl.vllm.experts.stored import StoredExpertLoader
        from nvfp4_tl.vllm.experts.support import (
            exchange_of,
            refuse_in_gpt_oss,
            refuse_replicas_of_stacks,
            refuse_unbalanceable,
        )
        from nvfp4_tl.vllm.fp8 import fp8_method

        count = layer.moe_config.num_logical_experts
        mixture = self.layers.mixture(prefix, layer.ckpt_gate_proj_name, count)
        self._first_mixture = self._first_mixture or mixture
        refuse_unbalanceable(layer, mixture, self._first_mixture)
        if self.model_type == _GPT_OSS and mixture.scheme.storage != Storage.NVFP4:
            refuse_in_gpt_oss(mixture, self.layers.stored)
        is_float = not self.index.is_nvfp4 or mixture.scheme == UNQUANTIZED
        if is_float and mixture.layouts and not self.model_type.startswith(_COPY_THEIR_STACKS):
            refuse_replicas_of_stacks(layer, mixture)
            mixture = mixture._replace(layouts={})  # a model knows best how its own floats lie
        elif not mixture.layouts and self.model_type.startswith(_TAKE_ONLY_STACKS):
            usual = Layout.usual(self.model_type, mixture.name, count)
            mixture = mixture._replace(layouts={mixture.name: usual})
        if mixture.scheme == UNQUANTIZED:
            return None
        layer.nvfp4_mixture = mixture
        if mixture.scheme.storage == Storage.FP8:
            return fp8_method(self.index.description, mixture.scheme, layer)
        loader = StoredExpertLoader() if self.index.is_nvfp4 else QuantizingExpertLoader()
        method = ExchangingExpertsMethod if exchange_of(layer) else NVFP4ExpertsMethod
        method = AdaptableExpertsMethod if is_lora_target(layer) else method
        return method(layer, loader, mixture, self.settings)

    def _head_method(self, layer: ParallelLMHead, prefix: str) -> QuantizeMethodBase | None:
        from nvfp4_tl.vllm.embedding import DequantizedHeadMethod
        from nvfp4_tl.vllm.head import CopiedHeadMethod
        from nvfp4_tl.vllm.stored import StoredLoader

        self._has_head = True
        names = self.layers.sources(prefix, {})
        option = _option_that_reads_the_head(get_current_vllm_config())
        if stored := self.index.layers.get(names[0]):
            if self.settings.has_shortlist:
                raise NVFP4Error(
                    f"A shortlist needs a 16-bit head, but {names[0]} is stored quantized. Take "
                    "head out of --additional-config."
                )
            if option and stored.scheme.storage == Storage.NVFP4 and not self.ties_head:
                logger.info_once("nvfp4_tl dequantizes %s, for %s", names[0], option)
                self.layers.claim(names)
                return DequantizedHeadMethod(StoredLoader(), names[0])
            return self._linear_method(layer, prefix)
        if not (setting := self.settings.head_setting):
            return None
        if option:
            logger.warning_once("%s needs the head in floats, so %s has no effect", option, setting)
            return None
        logger.info_once("nvfp4_tl quantizes %s as it loads", names[0])
        if self.ties_head or self.settings.has_shortlist:
            return CopiedHeadMethod(self.settings)
        return self._quantizing_method(names)

    def _embedding_method(self, prefix: str) -> QuantizeMethodBase | None:
        from nvfp4_tl.vllm.embedding import DequantizedEmbeddingMethod
        from nvfp4_tl.vllm.stored import StoredLoader

        (name,) = self.layers.sources(prefix, {})
        if name not in self.index.layers:
            return None
        if self.layers.claim([name]) != W4A16:
            raise NVFP4Error(
                f"{name} is stored quantized, but not as {W4A16}, the only way in which "
                f"{QUANT_METHOD} reads embeddings. Quantize the model again, leaving it alone."
            )
        return DequantizedEmbeddingMethod(StoredLoader(), name)

    def check_built_model(self) -> None:
        """Refuse what shows only once every layer has asked for its method."""
        self._first_mixture = None  # a draft may be built next, and is balanced on its own
        if self._needs_head and not self._has_head:
            raise NVFP4Error(
                f"{self.settings.head_setting} is set, but vLLM's {self.model_type} model has no "
                "output head that a plugin can quantize. Take it out of --additional-config."
            )

    def _refuse_incomplete(self, vllm_config: VllmConfig) -> None:
        if vllm_config.load_config.load_format == "dummy":
            return
        if self.damage:
            raise NVFP4Error(self.damage)
        if self.account is None:  # vLLM's own check is turned on instead
            return
        model, missing = vllm_config.model_config, self.account.missing
        if model.runner_type != "generate":
            missing = [name for name in missing if not is_head_or_router(name)]
        if model.multimodal_config and model.multimodal_config.language_model_only:
            missing = [name for name in missing if not is_tower(name)]
        strays = self.account.strays if self.index.is_nvfp4 else []
        self.account._replace(missing=missing, strays=strays).check()


def _empty_model(hf_config: PreTrainedConfig) -> transformers.PreTrainedModel | None:
    try:
        with torch.device("meta"):
            return getattr(transformers, hf_config.architectures[0])(copy.deepcopy(hf_config))
    except Exception:  # vLLM serves models, and has config classes, that transformers lacks
        logger.debug("transformers cannot build %s", hf_config.architectures, exc_info=True)
        return None


def _option_that_reads_the_head(config: VllmConfig) -> str | None:
    """With one of these, vLLM takes the head's weights itself, and they must be floats."""
    if config.speculative_config and config.speculative_config.draft_lm_head_quantization:
        return "draft_lm_head_quantization"
    model = config.model_config
    is_wider = model.runner_type == "generate" and model.head_dtype != model.dtype
    return "head_dtype" if is_wider else None


def _must_have_head() -> bool:
    """Only the last stage of a pipeline has one, and a draft may borrow its target's."""
    from nvfp4_tl.vllm_internals import get_pp_group

    return get_pp_group().is_last_rank and get_current_vllm_config().speculative_config is None
