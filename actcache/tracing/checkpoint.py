"""Everything about a model but its weights: enough to encode prompts and to size a cache."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file, find_adapter_config_file, is_peft_available

from actcache.runtime.devices import choose_device
from actcache.runtime.errors import ActcacheError, first_line
from actcache.runtime.hashes import digest_json
from actcache.tracing.encoder import Encoder
from actcache.tracing.precision import automatic_dtype, mention_if_slow, saved_dtype
from actcache.tracing.settings import ModelSettings

# Saving a model again changes these and nothing that it computes.
INCIDENTAL = ("transformers_version", "dtype", "torch_dtype", "_name_or_path")


class Checkpoint:
    def __init__(
        self,
        name: str,
        settings: ModelSettings,
        *,
        bare: bool = False,
        processor_from: str | None = None,
        kept_dtype: str | None = None,
        download: bool = True,
    ) -> None:
        """
        Args:
            name: A Hub id or a folder.
            settings: How to load it.
            bare: End the model at its final norm, as a decision head does.
            processor_from: Where the processor is, if it is not with the config.
            kept_dtype: What "auto" means here, since a cache or a loaded model has it already.
            download: Whether the weights may be fetched now, to see their dtype.
        """
        # Quantised checkpoints fetch kernels from the Hub by a route that `use_kernels` does not close.
        os.environ.setdefault("USE_HUB_KERNELS", "0")
        self.name = name
        self.settings = settings
        self.bare = bare
        self.device = choose_device(settings.device)
        local = Path(name).is_dir()
        if local and settings.revision:
            raise ActcacheError(f"{name} is a folder, which has no revisions; drop --revision")
        self._revision = settings.revision or "main"
        with self._loading():
            self._refuse_ignored_adapter()
            self.config = transformers.AutoConfig.from_pretrained(
                name, revision=self._revision, trust_remote_code=False
            )
            config_file = Path(cached_file(name, "config.json", revision=self._revision))
            self.masked: bool = bare and self.config.model_type == "modernvbert"
            """Whether it is a masked language model, which attends both ways."""
            self.sees_images = self.masked or type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            is_language_model = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            if self.config.is_encoder_decoder or not (self.sees_images or is_language_model):
                raise ActcacheError(f"{name} is a {self.config.model_type}, not a decoder-only language model")
            processor = self._load_processor(processor_from)
            self.encoder = Encoder(processor, self.config, settings.processor or {}, settings.template or {})
        self.revision = None if local else config_file.parent.name  # The Hub's cache names a folder by commit.
        self.config_digest = digest_json(json.loads(config_file.read_bytes(), object_hook=_essentials))
        self.text_config = self.config.get_text_config()
        self.layers: int = self.text_config.num_hidden_layers
        self.width: int = self.text_config.hidden_size
        self.dtype = settings.dtype if settings.dtype != "auto" else kept_dtype or self._automatic_dtype(download)

    def saved_dtype(self, download: bool = True) -> str:
        with self._loading():
            return saved_dtype(self.name, self._revision, self.config.dtype or self.text_config.dtype, download)

    def load_weights(self, weights: dict[str, torch.Tensor] | None = None) -> Any:
        """The transformers model, from the checkpoint's own files unless `weights` are given."""
        mention_if_slow(self.dtype, self.device)
        module = self.load_as(self.dtype, self.settings.device_map or self.device, weights)
        if any(parameter.is_meta for parameter in module.parameters()):
            raise ActcacheError(f"{self.name} does not fit on the devices of its map, and offloading is not supported")
        return module.eval().requires_grad_(False)

    def load_as(self, dtype: str, device_map: Any, weights: dict[str, torch.Tensor] | None = None) -> Any:
        options = {
            "dtype": getattr(torch, dtype),
            "device_map": device_map,
            "revision": self._revision,
            "output_loading_info": True,
            "use_kernels": False,  # On a GPU, transformers would swap layers for code from the Hub.
        }
        if weights is not None:
            options |= {"config": self.config, "state_dict": weights}
        with self._loading(), _quietly():
            if self.bare:
                model_class = transformers.MODEL_MAPPING[type(self.config)]
            else:
                seeing, reading = transformers.AutoModelForImageTextToText, transformers.AutoModelForCausalLM
                model_class = seeing if self.sees_images else reading
                options["trust_remote_code"] = False
            module, report = model_class.from_pretrained(self.name if weights is None else None, **options)
        # transformers would fill these with random numbers and carry on.
        if missing := sorted(report["missing_keys"]):
            raise ActcacheError(f"{self.name} lacks {len(missing)} of its weights, such as {missing[0]}")
        if weights and (extra := sorted(report["unexpected_keys"])):
            raise ActcacheError(f"the checkpoint has {len(extra)} weights that its config does not, such as {extra[0]}")
        return module

    def _automatic_dtype(self, download: bool) -> str:
        dtype = automatic_dtype(self.saved_dtype(download), self.device)
        return "float32" if self.bare and dtype == "float16" else dtype  # A head's gradients underflow float16.

    def _refuse_ignored_adapter(self) -> None:
        if not is_peft_available() and find_adapter_config_file(self.name, revision=self._revision):
            raise ActcacheError(
                f"{self.name} has a PEFT adapter, such as a LoRA, which transformers ignores without peft; "
                "merge it into the weights, or run: pip install peft"
            )

    def _load_processor(self, elsewhere: str | None) -> Any:
        auto = transformers.AutoProcessor if self.sees_images else transformers.AutoTokenizer
        return auto.from_pretrained(elsewhere or self.name, revision=self._revision, trust_remote_code=False)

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
    shown = transformers.logging.is_progress_bar_enabled()
    verbosity = transformers.logging.get_verbosity()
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
