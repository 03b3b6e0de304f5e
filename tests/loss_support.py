"""`linear_cross_entropy` beside torch's own loss, both against float64."""

import torch
import torch.nn.functional as F

from cubinery.torch import linear_cross_entropy

#: Untrained; a vocabulary's frequent words; a model that predicts those; and logits whose exponentials overflow.
KINDS = ("random", "frequent", "trained", "huge")


def draw(kind, tokens, words, hidden, dtype=torch.bfloat16, device="cpu"):
    x, w = torch.randn(tokens, hidden, device=device), torch.randn(words, hidden, device=device) / hidden**0.5
    odds = torch.arange(1.0, words + 1, device=device) ** -(kind != "random")
    labels = torch.multinomial(odds, tokens, replacement=True)
    if kind == "trained":
        mean = F.normalize(torch.randn(hidden, device=device), dim=0)
        x, w = x + 8 * mean, 2 * w + ((odds.log() + 10) / 8 - 2 * w @ mean)[:, None] * mean
        labels = torch.multinomial((x @ w.T).softmax(-1), 1)[:, 0]
    labels[::7] = -100
    return x.to(dtype), (w * (60 if kind == "huge" else 1)).to(dtype), labels


def stock(x, w, labels, softcap=None, **options):
    logits = (x @ w.T).to(torch.promote_types(x.dtype, torch.float32))
    return F.cross_entropy(logits if softcap is None else softcap * torch.tanh(logits / softcap), labels, **options)


def results(loss, x, w, labels, **options):
    """The value and both gradients, after an incoming gradient that is no power of two."""
    x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
    value = loss(x, w, labels, **options)
    value.backward(torch.linspace(300, 700, value.numel()).view(value.shape).to(value))
    return value.detach(), x.grad, w.grad


def errors(found, exact):
    return [float((got - want).norm() / want.norm()) for got, want in zip(found, exact, strict=True)]


def assert_as_close_as_torch(x, w, labels, loss=linear_cross_entropy, **options):
    exact = results(stock, x.double(), w.double(), labels, **options)
    ours, theirs = (errors(results(it, x, w, labels, **options), exact) for it in (loss, stock))
    assert all(mine <= 1.5 * other + 1e-6 for mine, other in zip(ours, theirs, strict=True)), (ours, theirs)
