"""Brute-force answers from whole Jacobians and torch's own losses, without the package."""

import torch
import torch.nn.functional as F


def jacobian(model, x):
    """(output elements, weights), one backward pass per element."""
    weights = [p for p in model.parameters() if p.requires_grad]
    rows = [
        torch.autograd.grad(element, weights, retain_graph=True, materialize_grads=True)
        for element in model.eval()(x).flatten()
    ]
    return torch.stack([torch.cat([g.to_dense().flatten() for g in row]) for row in rows])


def summed_cross_entropy(output, y):
    return F.cross_entropy(output, y, reduction="sum")


def ggn(model, x, y, nll=summed_cross_entropy):
    output = model.eval()(x).detach()
    hessian = torch.autograd.functional.hessian(
        lambda z: nll(z.view_as(output), y), output.flatten()
    )
    j = jacobian(model, x)
    return j.T @ hessian @ j


def empirical_fisher(model, x, y, nll=summed_cross_entropy):
    output = model.eval()(x).detach().requires_grad_()
    (score,) = torch.autograd.grad(nll(output, y), output)
    gradients = (jacobian(model, x) * score.reshape(-1, 1)).unflatten(0, (len(y), -1)).sum(1)
    return gradients.T @ gradients


def log_det_and_effective(curvature, precision):
    std = torch.as_tensor(precision, dtype=curvature.dtype).expand(len(curvature)).rsqrt()
    values = torch.linalg.eigvalsh(curvature * torch.outer(std, std))
    return values.log1p().sum().item(), (values / (1 + values)).sum().item()


def squared_norm(model):
    return sum(p.square().sum().item() for p in model.parameters() if p.requires_grad)


def in_batches(x, y, size):
    return list(zip(x.split(size), y.split(size), strict=True))
