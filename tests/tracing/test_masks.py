import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from actcache.tracing.masks import SparseMask, attention_mask


def tree_sight(width, branch, trunk=20):
    at = torch.arange(width)
    return (at[:, None] >= at) & ((at < trunk) | (at[:, None] // branch == at // branch))


@pytest.mark.parametrize(("width", "trunk"), [(256, 20), (301, 20), (400, 300), (260, 260)])
def test_skipping_hidden_keys_changes_neither_attention_nor_its_gradient(width, trunk):
    sees = torch.stack([tree_sight(width, 17, trunk), tree_sight(width, 50, trunk)])
    inputs = [torch.randn(2, 3, width, 8, requires_grad=True) for _ in range(3)]
    query, key, value = inputs
    mask = attention_mask(sees, torch.float32)
    assert isinstance(mask, SparseMask)
    found = scaled_dot_product_attention(*inputs, attn_mask=mask, scale=0.3)
    expected = (0.3 * query @ key.mT).masked_fill(~sees[:, None], -torch.inf).softmax(-1) @ value
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(each.square().sum(), inputs) for each in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_what_a_model_makes_of_the_mask_is_a_plain_tensor():
    sees = tree_sight(256, 17)[None]
    mask = attention_mask(sees, torch.float32)
    assert {type(mask[:, :, :, :200]), type(mask + 1), type(mask.double())} == {torch.Tensor}
    assert torch.equal(mask[:, 0] == 0, sees)
