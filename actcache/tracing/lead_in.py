"""Find how a model opens its answer to a multiple-choice question, so that the last position is read at the label.

SmolVLM replies " Answer: B", and Qwen3 first thinks aloud. Straight after the prompt their labels have almost no
probability, and an accuracy there means nothing. So when no prefill is given, thinking is turned off, and the model's
own greedy words are followed, on several records, until the labels are likely.
"""

import statistics
from collections.abc import Sequence
from contextlib import suppress

import torch

from actcache.data.examples import Example
from actcache.runtime.devices import is_out_of_memory
from actcache.runtime.errors import ActcacheError
from actcache.runtime.hashes import digest_json
from actcache.runtime.products import full_precision
from actcache.runtime.progress import notify
from actcache.runtime.text.words import mentions, word_key
from actcache.tracing.backbone import Backbone
from actcache.tracing.encoder import Encoder
from actcache.tracing.features import ImageFeatures
from actcache.tracing.prompts import Prefill, ProcessedImages, Prompt

SAMPLED_RECORDS = 5
MOST_TOKENS = 8
# Of the labels' total probability, in the median record. The search ends at the first, and falls back on the second.
LIKELY = 0.5
PLAUSIBLE = 0.1


def sample_ranks(count: int) -> list[int]:
    """Which of the multiple-choice records to ask. An even stride could meet only one variant of each question."""
    if count <= SAMPLED_RECORDS:
        return list(range(count))
    golden_ratio = (5**0.5 - 1) / 2
    return sorted({int(count * (number * golden_ratio % 1)) for number in range(SAMPLED_RECORDS)})


def find_prefill(backbone: Backbone, encoder: Encoder, examples: Sequence[Example], features: ImageFeatures) -> Prefill:
    """For the records that `sample_ranks` chose. The same records always get the same answer."""
    if not examples:
        return Prefill()
    asked = [(example.turns, example.raw, example.image_key, example.choices) for example in examples]
    key = "prefill", digest_json([asked, repr([encoder.options, encoder.chat.arguments])])
    if key not in backbone.learnt:
        with torch.no_grad(), full_precision():
            backbone.learnt[key] = _follow_model(backbone, encoder, examples, features)
    prefill = backbone.learnt[key]
    notice = _describe(prefill)
    if notice and backbone.learnt.get("latest notice") != notice:
        backbone.learnt["latest notice"] = notice
        notify(notice)
    return prefill


def _describe(prefill: Prefill) -> str:
    changes = ["with thinking turned off"] if prefill.template_options else []
    if prefill.text:
        changes.append(f"after the model's own lead-in {prefill.text!r}")
    if not changes:
        return ""
    return f"reading multiple-choice answers {' and '.join(changes)}; give --prefill to choose another, or an empty one"


def _follow_model(
    backbone: Backbone, encoder: Encoder, examples: Sequence[Example], features: ImageFeatures
) -> Prefill:
    none = Prefill(found=True, template_options=encoder.chat.without_thinking)
    usable: list[tuple[Example, ProcessedImages | None]] = []
    for example in examples:
        with suppress(ActcacheError):  # Its turn will come, and then it is named.
            images = encoder.process_images(example.images)
            encoder.encode(example, images, none)
            usable.append((example, images))
    prefill = best = none
    best_mass = 0.0
    for _ in range(MOST_TOKENS + 1):
        try:
            prompts = [encoder.encode(example, images, prefill) for example, images in usable]
        except ActcacheError:
            break
        answers = list(filter(None, (_next_token(backbone, prompt, features) for prompt in prompts)))
        if not answers:
            break
        mass = statistics.median(mass for mass, _ in answers)
        if mass >= PLAUSIBLE and mass > best_mass:
            best = prefill
            best_mass = mass
        tokens = {token for _, token in answers}
        if mass >= LIKELY or len(tokens) > 1:
            break
        (spelling,) = encoder.tokenizer.spell(list(tokens))
        prefill = prefill._replace(text=prefill.text + spelling)
        if spelling in encoder.tokenizer.special_spellings or any(_gives_away(prefill.text, each) for each in examples):
            break
    return best


def _next_token(backbone: Backbone, prompt: Prompt, features: ImageFeatures) -> tuple[float, int] | None:
    """The probability that a label comes after the prefill, and the likeliest token there. None if the model fails."""
    assert prompt.choices
    lead = prompt.choices.lead
    last_only = {"logits_to_keep": len(lead) + 1} if backbone.takes("logits_to_keep") else {}
    try:
        reused = features.of(prompt.images) if prompt.images and backbone.takes_features else None
        inputs = backbone.plain_inputs(prompt, reused)
        logits = backbone.module(**inputs, **last_only, use_cache=False).logits[0, -len(lead) - 1 :]
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, RuntimeError | ValueError | IndexError):
            return None
        raise
    probabilities = logits.float().softmax(-1).cpu()
    if not probabilities.isfinite().all():
        return None
    mass = probabilities[range(len(lead)), lead].prod() * probabilities[-1, prompt.choices.label_ids].sum()
    return mass.item(), int(probabilities[0].argmax())


def _gives_away(text: str, example: Example) -> bool:
    """Whether a lead-in says one of the labels or options, and so has begun to answer."""
    assert example.choices
    says_label = any(label in text.replace(".", " ").replace(":", " ").split() for label in example.choices.labels)
    return says_label or any(mentions(text, word_key(option)) for option in example.choices.options if option)
