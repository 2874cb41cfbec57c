"""Everything about a model but its weights: enough to encode prompts and to size a cache."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from actcache.data.locations import HUB_ID
from actcache.runtime.devices import choose_device
from actcache.runtime.errors import ActcacheError, first_line
from actcache.runtime.hashes import digest_json
from actcache.tracing.adapters import Adapter
from actcache.tracing.encoder import Encoder
from actcache.tracing.precision import automatic_dtype, mention_if_slow, saved_dtype
from actcache.tracing.quantisation import describe_quantisation, loading_options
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
        self._base = name
        """Where the weights are, which for an adapter is elsewhere."""
        with self._loading():
            self.adapter = self._find_adapter()
            self.config = transformers.AutoConfig.from_pretrained(
                self._base, revision=self._revision, trust_remote_code=False
            )
            config_file = Path(cached_file(self._base, "config.json", revision=self._revision))
            self.quantisation = describe_quantisation(self.config, settings.bits)
            self.masked: bool = bare and self.config.model_type == "modernvbert"
            """Whether it is a masked language model, which attends both ways."""
            self.sees_images = self.masked or type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            is_language_model = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            if self.config.is_encoder_decoder or not (self.sees_images or is_language_model):
                raise ActcacheError(f"{name} is a {self.config.model_type}, not a decoder-only language model")
            processor = self._load_processor(processor_from)
            self.encoder = Encoder(processor, self.config, settings.processor or {}, settings.template or {})
        if settings.adapter is not None:
            self.name = f"{name} + {settings.adapter}"
        self.given_name = name
        self.revision = (
            None if Path(self._base).is_dir() else config_file.parent.name
        )  # The Hub's cache names a folder by commit.
        self.config_digest = digest_json(json.loads(config_file.read_bytes(), object_hook=_essentials))
        self.text_config = self.config.get_text_config()
        self.layers: int = self.text_config.num_hidden_layers
        self.width: int = self.text_config.hidden_size
        self.dtype = settings.dtype if settings.dtype != "auto" else kept_dtype or self._automatic_dtype(download)

    def saved_dtype(self, download: bool = True) -> str:
        with self._loading():
            return saved_dtype(self._base, self._revision, self.config.dtype or self.text_config.dtype, download)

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
        options |= loading_options(self.settings.bits, getattr(torch, dtype))
        if weights is not None:
            options |= {"config": self.config, "state_dict": weights}
        with self._loading(), _quietly():
            if self.bare:
                model_class = transformers.MODEL_MAPPING[type(self.config)]
            else:
                seeing, reading = transformers.AutoModelForImageTextToText, transformers.AutoModelForCausalLM
                model_class = seeing if self.sees_images else reading
                options["trust_remote_code"] = False
            module, report = model_class.from_pretrained(self._base if weights is None else None, **options)
        # transformers would fill these with random numbers and carry on.
        if missing := sorted(report["missing_keys"]):
            raise ActcacheError(f"{self.name} lacks {len(missing)} of its weights, such as {missing[0]}")
        if weights and (extra := sorted(report["unexpected_keys"])):
            raise ActcacheError(f"the checkpoint has {len(extra)} weights that its config does not, such as {extra[0]}")
        if self.adapter and not getattr(module, "_hf_peft_config_loaded", False):
            with self._loading():
                self.adapter.apply(module)
        return module

    def _automatic_dtype(self, download: bool) -> str:
        dtype = automatic_dtype(self.saved_dtype(download), self.device)
        return "float32" if self.bare and dtype == "float16" else dtype  # A head's gradients underflow float16.

    def _find_adapter(self) -> Adapter | None:
        """The one that was given, or that the model's own folder has. A folder with nothing else names its base."""
        own = Adapter.find(self.name, self._revision)
        if self.settings.adapter is not None:
            given = Adapter.find(os.fspath(self.settings.adapter), "main")
            if own or not given:
                raise ActcacheError(
                    f"{self.name} has an adapter already"
                    if own
                    else f"{self.settings.adapter} has no adapter_config.json"
                )
            return given
        lenient = {"_raise_exceptions_for_missing_entries": False}
        if own and not cached_file(self.name, "config.json", revision=self._revision, **lenient):
            self._base = own.config.get("base_model_name_or_path") or ""
            self._revision = own.config.get("revision") or "main"
            if (
                not (Path(self._base).is_dir() or HUB_ID.fullmatch(self._base) or self._base.isalnum())
                or not self._base
            ):
                raise ActcacheError(
                    f"the base model of the adapter {self.name} is {self._base!r}, which is not here; name the base "
                    "model, and give this as --adapter"
                )
        return own

    def _load_processor(self, elsewhere: str | None) -> Any:
        """An adapter that was saved with a processor or a tokenizer was trained with that one."""
        auto = transformers.AutoProcessor if self.sees_images else transformers.AutoTokenizer
        name = elsewhere or self._base
        revision = self._revision
        if self.adapter and not elsewhere:
            marks = ["processor_config.json", "preprocessor_config.json"] if self.sees_images else ["tokenizer.json"]
            lenient = {"revision": self.adapter.revision, "_raise_exceptions_for_missing_entries": False}
            if any(cached_file(self.adapter.name, mark, **lenient) for mark in marks):
                name, revision, _ = self.adapter
        return auto.from_pretrained(name, revision=revision, trust_remote_code=False)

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
            if getattr(self, "quantisation", None):
                advice = f"its quantisation ({self.quantisation}) may need a package or a GPU that is not here"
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
