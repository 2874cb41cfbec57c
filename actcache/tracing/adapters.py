"""LoRA adapters, through peft. An adapter stays beside the weights, since merging it in 16 bits would round it away."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers.utils import find_adapter_config_file

from actcache.runtime.errors import ActcacheError, require_package
from actcache.runtime.hashes import digest_json

# Saving an adapter again, or moving its base, changes these and nothing that it computes.
INCIDENTAL = ("base_model_name_or_path", "revision", "peft_version", "inference_mode", "auto_mapping", "target_modules")


class Adapter(NamedTuple):
    name: str
    revision: str
    config: dict[str, Any]

    @classmethod
    def find(cls, name: str, revision: str) -> "Adapter | None":
        """None if the folder or the Hub id has none."""
        path = find_adapter_config_file(name, revision=revision)
        if path is None:
            return None
        config = json.loads(Path(path).read_bytes())
        if config.get("peft_type") != "LORA" or config.get("alora_invocation_tokens"):
            raise ActcacheError(f"{name} is a {config.get('peft_type')} adapter, and only a plain LoRA is supported")
        require_package("peft", "adapters")
        return cls(name, revision, config)

    @property
    def provenance(self) -> dict[str, Any]:
        """Its weights are in the model's digest."""
        essential = {name: value for name, value in self.config.items() if name not in INCIDENTAL and value}
        return {"rank": self.config.get("r"), "alpha": self.config.get("lora_alpha"), "config": digest_json(essential)}

    def apply(self, module: Any) -> None:
        import peft

        config = peft.LoraConfig.from_pretrained(self.name, revision=self.revision)
        config.inference_mode = True
        wrapped = peft.PeftModel(module, config)
        report = wrapped.load_adapter(self.name, "default", revision=self.revision, torch_device="cpu")
        # peft would leave these at zero, and the model would be the base model.
        if unmatched := [*report.missing_keys, *report.unexpected_keys]:
            raise ActcacheError(
                f"{len(unmatched)} weights of the adapter {self.name} do not fit the model, such as {unmatched[0]}"
            )
        head: Any = module.get_output_embeddings()
        if isinstance(head, peft.utils.ModulesToSaveWrapper):
            module.set_output_embeddings(head.modules_to_save["default"])
        elif hasattr(head, "merge"):  # The readout is one matrix, which may be the embeddings'.
            plain: Any = head.get_base_layer()
            plain.weight = torch.nn.Parameter(plain.weight.clone())
            head.merge()
            module.set_output_embeddings(plain)
