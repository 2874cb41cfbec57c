import pytest
import torch

from actcache.heads.soap import EPSILON, MOMENTUM, REFRESH_EVERY, SQUARE_DECAY, Soap


@pytest.mark.parametrize("wide", [False, True])
def test_it_is_adamw_in_the_basis_of_the_first_gradient(wide):
    torch.manual_seed(0)
    start, first, *gradients = torch.randn(REFRESH_EVERY + 2, 9, 5)
    basis, ours = torch.linalg.svd(first)[2].T, (start.T if wide else start).clone()
    rotated = start @ basis
    soap, adam = Soap([ours], 0.1, 0.2), torch.optim.AdamW([rotated], 0.1, (MOMENTUM, SQUARE_DECAY), EPSILON, 0.2)
    for gradient in (first, *gradients):
        ours.grad = gradient.T if wide else gradient
        soap.step()
    for gradient in gradients:
        rotated.grad = gradient @ basis
        adam.step()
    assert torch.allclose(ours.T if wide else ours, rotated @ basis.T, atol=1e-4)


def test_it_fits_inputs_that_are_nearly_all_alike():
    torch.manual_seed(0)
    x, truth = torch.randn(512, 16) + 100 * torch.randn(16), torch.randn(32, 16)

    def error(kind):
        weight = torch.zeros_like(truth, requires_grad=True)
        rule = kind([weight], lr=0.05, weight_decay=0)
        for _ in range(300):
            rule.zero_grad()
            (x @ (weight - truth).T).square().mean().backward()
            rule.step()
        return (weight - truth).norm() / truth.norm()

    assert error(Soap) < 0.1 < 0.5 < error(torch.optim.AdamW)
