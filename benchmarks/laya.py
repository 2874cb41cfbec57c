"""The Laya head beside its published design, on SmolVLM-256M at 512 pixels. Both sides have the same weights."""

import tempfile
from pathlib import Path

import torch
import transformers
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

import actcache
from actcache.data.images import ImageFile
from actcache.heads.questions import Question
from actcache.heads.sequences import option_orders
from actcache.heads.settings import TYPES
from actcache.runtime.hashes import digest
from benchmarks.harness import SMOLVLM, compare, race

BATCH = 8
EPOCHS = 3
QUESTIONS = [
    {
        "type": "choice",
        "instructions": "What colour is the largest shape?",
        "criteria": ["red", "green", "blue", "pink"],
    },
    {"type": "score", "instructions": "How crowded is the scene?", "criteria": ["empty", "sparse", "busy", "full"]},
    {"type": "noul", "instructions": "Is there a circle?"},
]


class Published:
    """One whole row for each question and order, under the block mask, through stock encoder layers in float32."""

    def __init__(self, head, path):
        self.head = head
        self.encoder = head.sequences.encoder
        self.module = transformers.AutoModel.from_pretrained(SMOLVLM, dtype=head.backbone.module.dtype)
        self.module.to(head.backbone.device)
        self.visuals = self.encoder.process_images([ImageFile(str(path), digest(Path(path).read_bytes()))])

    def features(self, paths):
        pixels = self.encoder.processor.image_processor(
            [[Image.open(path)] for path in paths], return_tensors="pt", **self.encoder.options
        )
        with torch.no_grad():
            return self.module.get_image_features(pixels["pixel_values"].to(self.module.device)).pooler_output

    def logits(self, asked, features):
        network = self.head.network
        device = self.module.device
        rows = [self.head.sequences.lay_out(self.visuals, "", question).row(order) for question, order in asked]
        ids = pad_sequence([torch.tensor(row.ids) for row in rows], batch_first=True, padding_value=2).to(device)
        positions = torch.arange(ids.shape[1], device=device)
        padding = positions >= torch.tensor([[len(row.ids)] for row in rows], device=device)
        in_options = positions >= torch.tensor([[row.starts[0]] for row in rows], device=device)
        causal = positions[:, None] >= positions
        sees = (causal | (in_options[:, :, None] & in_options[:, None])) & ~padding[:, None]
        mask = torch.zeros_like(sees, dtype=self.module.dtype).masked_fill(~sees, torch.finfo(self.module.dtype).min)
        embedded = self.module.inputs_merger(ids, self.module.get_input_embeddings()(ids), torch.cat(features))
        h = self.module.text_model(
            inputs_embeds=embedded, attention_mask=mask[:, None], use_cache=False
        ).last_hidden_state
        h = h.float() + network.type_emb.weight[[TYPES.index(question.type) for question, _ in asked]][:, None]
        for layer in network.layers:
            h = layer(h, src_key_padding_mask=padding)
        return [network.scorer(states[row.markers])[:, 0] for states, row in zip(h, rows, strict=True)]


def laya(scenes=40):
    with tempfile.TemporaryDirectory() as folder:
        actcache.data.make_shapes(folder, scenes)
        paths = sorted(Path(folder, "images").iterdir())
        records = [{"image": str(path), "question": question, "label": 1} for path in paths for question in QUESTIONS]
        head = actcache.heads.train(SMOLVLM, records[:30], steps=3, batch=3)  # This also pays for the imports.
        peer = Published(head, paths[0])
        peer.module.load_state_dict(head.backbone.module.state_dict())
        _predict(head, peer, paths[0])
        ours, theirs = race(
            1, lambda: actcache.heads.train(SMOLVLM, records, epochs=EPOCHS, batch=12), lambda: _train(head, paths)
        )
    compare(f"{EPOCHS} last-n epochs on {scenes} images", ours, "the tower every step", theirs)


def _predict(head, peer, path):
    variants = [
        each | {"instructions": each["instructions"].replace("?", f" at spot {spot}?")}
        for spot in range(5)
        for each in QUESTIONS
    ]
    questions = dict(enumerate(variants))
    found = {}
    for orders in (1, 4):
        asked = [
            (each, order) for each in map(Question.parse, variants) for order in option_orders(len(each.names), orders)
        ]

        @torch.no_grad()
        def published(asked=asked):
            features = peer.features([path])
            batches = (asked[start : start + BATCH] for start in range(0, len(asked), BATCH))
            found["theirs"] = [logits for some in batches for logits in peer.logits(some, features * len(some))]

        def shared(orders=orders):
            found["ours"] = head.predict({"image": path}, questions, orders, temperature=1)["answers"][0]

        ours, theirs = race(5, shared, published)
        expected = torch.stack(found["theirs"][:orders]).mean(0).softmax(0).cpu()
        torch.testing.assert_close(
            torch.tensor(list(found["ours"]["probabilities"].values())), expected, atol=0.03, rtol=0
        )
        compare(f"15 questions, n_permutations={orders}", ours, "a whole row each", theirs)


def _train(head, paths):
    """The same job: load, train on eight tenths of the images, and answer about one tenth.

    The three questions about an image share one run of the tower, which flatters the published loop.
    """
    peer = Published(head, paths[0])
    tenth = len(paths) // 10
    peer.module.requires_grad_(False)
    trained = [*peer.module.text_model.layers[-4:].parameters(), *head.network.parameters()]
    optimiser = torch.optim.AdamW([parameter.requires_grad_() for parameter in trained], 1e-5)
    asked = [(each, range(len(each.names))) for each in map(Question.parse, QUESTIONS)]

    def answer(some):
        return peer.logits(asked * len(some), [each for each in peer.features(some) for _ in asked])

    drawn = paths[2 * tenth :] * EPOCHS
    head.network.train()
    for start in range(0, len(drawn), 4):
        losses = [-logits.log_softmax(0)[1] for logits in answer(drawn[start : start + 4])]
        torch.stack(losses).mean().backward()
        optimiser.step()
        optimiser.zero_grad()
    head.network.eval()
    with torch.no_grad():
        answer(paths[:tenth])
