"""lightop as one of transformers' quantisers, which is how it takes part in `from_pretrained` and `save_pretrained`."""

import copy
import json
from pathlib import Path
from typing import Any

import transformers
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils import cached_file
from transformers.utils.quantization_config import QuantizationConfigMixin

from .loading import Loader
from .saving import checkpoint_of
from .settings import refusal, settings_of

_METHOD = "lightop"
_HUB_OPTIONS = "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"
_CONFIG_NAMES = "quantization_config", "compression_config"
_OWN_FILES = "quantize_config.json", "quant_config.json"  # AutoGPTQ's and AutoAWQ's
MOST_CONFIG_BYTES = 16 << 20


@register_quantization_config(_METHOD)
class Config(QuantizationConfigMixin):  # type: ignore[misc]
    """Carries a checkpoint's own config through `from_pretrained`. It is never saved."""

    def __init__(self, stored: Any = None, key_mapping: Any = None, quant_method: str = _METHOD) -> None:
        self.stored, self.key_mapping, self.quant_method = stored, key_mapping, quant_method


@register_quantizer(_METHOD)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *arguments: Any, device_map: Any = None, **options: Any) -> None:
        devices = {str(each) for each in device_map.values()} if isinstance(device_map, dict) else set()
        if "disk" in devices or ("cpu" in devices and len(devices) > 1):
            raise refusal(f"the model must fit on the GPUs or on the CPU, but the device map offloads it: {device_map}")

    def preprocess_model(self, model: Any, checkpoint_files: Any = None, **options: Any) -> None:
        config = self.quantization_config
        self._loader = Loader(model, checkpoint_files, settings_of(config.stored), config.key_mapping)

    def postprocess_model(self, model: Any, **options: Any) -> None:
        self._loader.finish(model)
        del self._loader, model.config.quantization_config

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # then only the adapters are saved
            return None, {}
        state, config = checkpoint_of(model)
        vars(model.config).pop("quantization_config", None)
        if config:
            model.config.quantization_config = config
        return state, {}


def attach(model: Any) -> None:
    model.hf_quantizer = Quantizer(Config())
    # Saving writes to the config, which a float model may share.
    shared, own = model.config, copy.copy(model.config)
    for layer in model.modules():
        if vars(layer).get("config") is shared:
            layer.config = own


def load(name: str, options: dict[str, Any]) -> Any:
    if options.get("quantization_config") is not None:
        raise refusal("quantization_config must not be given, since the checkpoint's own holds")
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    config = copy.deepcopy(options.pop("config", None))
    if not isinstance(config, transformers.PreTrainedConfig):
        if config is None:
            _config_file(name, "config.json", hub)
        config = transformers.AutoConfig.from_pretrained(
            config or name, trust_remote_code=options.get("trust_remote_code"), **hub
        )
    for key in [key for key in options if key not in ("dtype", "torch_dtype") and hasattr(config, key)]:
        setattr(config, key, options.pop(key))
    stored = _take_stored_config(config, name, hub)
    settings_of(stored)  # to refuse it before the weights are downloaded
    config.quantization_config = {"quant_method": _METHOD, "stored": stored, "key_mapping": options.get("key_mapping")}
    if (base := stored.get("model_file_base_name")) and _file(name, f"{base}.safetensors", hub):
        config.transformers_weights = f"{base}.safetensors"

    is_remote = options.get("trust_remote_code") and getattr(config, "auto_map", None)
    architecture = "" if is_remote else next(iter(config.architectures or ()), "")
    maker = getattr(transformers, architecture, None) or transformers.AutoModelForCausalLM
    model, info = maker.from_pretrained(name, config=config, **options | {"output_loading_info": True})
    vars(model.config).pop("transformers_weights", None)
    if missing := sorted(info["missing_keys"]):
        raise refusal(f"the checkpoint lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    return (model, info) if options.get("output_loading_info") else model


def _take_stored_config(config: Any, name: str, hub: dict[str, Any]) -> Any:
    found = [
        vars(each).pop(key, None) for each in (config, config.get_text_config(decoder=True)) for key in _CONFIG_NAMES
    ]
    if stored := next(filter(None, found), None):
        return stored.to_dict() if isinstance(stored, QuantizationConfigMixin) else stored
    for path in filter(None, (_config_file(name, each, hub) for each in _OWN_FILES)):
        try:
            return json.loads(Path(path).read_bytes())
        except (ValueError, RecursionError) as error:
            raise refusal(f"{path} is not valid JSON: {error}") from None
    raise refusal(f"{name} has no quantization_config. For a float checkpoint, call from_pretrained and then quantize")


def _config_file(name: str, file: str, hub: dict[str, Any]) -> str | None:
    path = _file(name, file, hub)
    if path and Path(path).stat().st_size > MOST_CONFIG_BYTES:
        raise refusal(f"{path} is over {MOST_CONFIG_BYTES >> 20} MB, the most that a config may be")
    return path


def _file(name: str, file: str, hub: dict[str, Any]) -> str | None:
    path: str | None = cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)
    return path
