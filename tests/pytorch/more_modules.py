"""Modules with random ops, folded weights, modes and outputs of their own."""

import math

import torch
from torch import nn


class Around(nn.Module):
    """Puts a function between two layers."""

    def __init__(self, function, last=torch.sigmoid):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.decoder, self.function, self.last = nn.Linear(8, 8), nn.Linear(8, 8), function, last

    def forward(self, x):
        return self.last(self.decoder(self.function(self.encoder(x))))


def rounded(y):
    return torch.round(torch.sigmoid(y), decimals=2)


def _two_draws(z):
    first, second = torch.randn_like(z), torch.randn_like(z)
    return z * second.exp() + first.sin()


def _unused_draw(z):
    torch.rand([])
    return z


DRAWS = {
    "normal": lambda z: z + 1e-3 * torch.randn_like(z),
    "uniform": lambda z: z + torch.rand_like(z),
    "folded": lambda z: z * (torch.rand_like(z) * 2 - 1),
    "two": _two_draws,
    "in_place": lambda z: z + torch.empty_like(z).normal_(1, 2),
    "integers": lambda z: z + torch.randint(0, 5, (3, 6, 8)),
    "unused": _unused_draw,
}


class Samples(nn.Module):
    """The sampling of a variational autoencoder, which also returns the two layers that it samples from."""

    def __init__(self, exponent):
        super().__init__()
        torch.manual_seed(0)
        self.mean, self.log_variance, self.exponent = nn.Linear(8, 8), nn.Linear(8, 8), exponent

    def forward(self, x):
        mean, log_variance = self.mean(x), self.log_variance(x)
        return mean + torch.randn_like(mean) * torch.exp(self.exponent * log_variance), mean, log_variance


class Masks(nn.Module):
    def __init__(self, negates):
        super().__init__()
        self.negates = negates
        self.register_buffer("mask", torch.arange(8) > 5)

    def forward(self, x):
        return (-x if self.negates else x).masked_fill(self.mask, 3)


def warns_harmlessly(z):
    if z.shape[-1] == 8:
        return z.tanh()
    return z


class SwitchesInEval(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.probabilities = nn.Linear(8, 4), False

    def train(self, mode=True):
        self.probabilities = not mode
        return super().train(mode)

    def forward(self, x):
        return self.fc(x).softmax(-1) if self.probabilities else self.fc(x)


def conv_and_norm(variance):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv1d(6, 16, 3), nn.BatchNorm1d(16), nn.ReLU()).eval()
    module[1].running_var.fill_(variance)
    return module


class Buckets(nn.Module):
    """A bias for each distance. Far ones share one on a log scale, and some of them lie on the edge of a bucket."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(16, 2)

    def forward(self, x):
        place = torch.arange(x.size(1))
        distance = (place[None] - place[:, None]).abs()
        far = 8 + (torch.log(distance.float().clamp(min=1) / 8) / math.log(16) * 8).long()
        return self.table(torch.where(distance < 8, distance, far.clamp(max=15))).permute(2, 0, 1).softmax(-1) @ x
