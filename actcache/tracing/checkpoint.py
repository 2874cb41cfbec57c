"""Everything about a model but its weights: enough to encode prompts and to size a cache."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from actcache.runtime.devices import choose_device, has_bfloat16
from actcache.runtime.errors import ActcacheError, first_line
from actcache.runtime.hashes import digest_json
from actcache.tracing.encoder import Encoder
from actcache.tracing.settings import ModelSettings

# Saving a model again changes these and nothing that it computes.
INCIDENTAL = ("transformers_version", "dtype", "torch_dtype", "_name_or_path")


class Checkpoint:
    def __init__(
        self, name: str, settings: ModelSettings, *, bare: bool = False, processor_from: str | None = None
    ) -> None:
        """A `bare` model ends at its final norm."""
        self.name, self.settings, self.bare = name, settings, bare
        if settings.device and settings.device_map:
            raise ActcacheError("give either a device or a device map, not both")
        self.device = choose_device(settings.device)
        automatic = "bfloat16" if has_bfloat16(self.device) else "float32"
        self.dtype = automatic if settings.dtype == "auto" else settings.dtype
        local = Path(name).is_dir()
        if local and settings.revision:
            raise ActcacheError(f"{name} is a folder, which has no revisions; drop --revision")
        self._source = {"revision": settings.revision or "main", "trust_remote_code": False}
        with self._loading():
            self.config = transformers.AutoConfig.from_pretrained(name, **self._source)
            config_file = Path(cached_file(name, "config.json", revision=self._source["revision"]))
            self.masked: bool = bare and self.config.model_type == "modernvbert"
            self.sees_images = self.masked or type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            is_language_model = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            if self.config.is_encoder_decoder or not (self.sees_images or is_language_model):
                raise ActcacheError(f"{name} is a {self.config.model_type}, not a decoder-only language model")
            self.encoder = Encoder(self._load_processor(processor_from), self.config, settings.processor)
        self.revision = None if local else config_file.parent.name  # The Hub's cache names a folder by commit.
        self.config_digest = digest_json(json.loads(config_file.read_bytes(), object_hook=_essentials))
        self.text_config = self.config.get_text_config()
        self.layers: int = self.text_config.num_hidden_layers
        self.width: int = self.text_config.hidden_size

    def load_weights(self, weights: dict[str, torch.Tensor] | None = None) -> Any:
        """From the checkpoint's own files, unless they are given."""
        auto = transformers.AutoModelForImageTextToText if self.sees_images else transformers.AutoModelForCausalLM
        with self._loading(), _quietly():
            auto = transformers.MODEL_MAPPING[type(self.config)] if self.bare else auto
            module, report = auto.from_pretrained(
                self.name if weights is None else None,
                **({} if weights is None else {"config": self.config, "state_dict": weights}),
                dtype=getattr(torch, self.dtype),
                device_map=self.settings.device_map or self.device,
                output_loading_info=True,
                revision=self._source["revision"],
                **({} if self.bare else {"trust_remote_code": False}),
            )
        # transformers would fill these with random numbers and carry on.
        if missing := sorted(report["missing_keys"]):
            raise ActcacheError(f"{self.name} lacks {len(missing)} of its weights, such as {missing[0]}")
        if weights and (extra := sorted(report["unexpected_keys"])):
            raise ActcacheError(f"the checkpoint has {len(extra)} weights that its config does not, such as {extra[0]}")
        if any(parameter.is_meta for parameter in module.parameters()):
            raise ActcacheError(f"{self.name} does not fit on the devices of its map, and offloading is not supported")
        return module.eval().requires_grad_(False)

    def _load_processor(self, elsewhere: str | None) -> Any:
        auto = transformers.AutoProcessor if self.sees_images else transformers.AutoTokenizer
        return auto.from_pretrained(elsewhere or self.name, **self._source)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except ActcacheError:
            raise
        except torch.OutOfMemoryError:
            raise ActcacheError(f"{self.name} does not fit on {self.device}; pass --device-map auto") from None
        except Exception as error:  # The Hub client, the config classes and safetensors each have their own.
            advice = "check the model's name or folder, and your access to it"
            raise ActcacheError(f"cannot load model {self.name}: {first_line(error).rstrip('.')}; {advice}") from None


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers draws its bar even into a log file, and in front of a one-line error. We judge its report."""
    shown, verbosity = transformers.logging.is_progress_bar_enabled(), transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        if shown:
            transformers.logging.enable_progress_bar()


def _essentials(config: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name not in INCIDENTAL}
