"""PatchAutoencoder.transform in PyTorch, and a small CNN tuned for time to accuracy."""

import math

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn
from torch.nn import functional

from tensorae import PatchAutoencoder

CHUNK = 8  # samples at a time, so that their feature maps stay in cache


def encoders(model: PatchAutoencoder, with_bfloat16: bool) -> dict:
    """As ours does, they compute half of the filters and never form a normalised patch."""
    order, geometry = len(model.pool_shape_), model._geometry
    has_channels, half = geometry.is_channel[-1], len(model._filters)
    filters = torch.tensor(model.filters_[:half]).reshape(half, *model.patch_shape_[:order], -1)
    size, stride = filters[0].numel(), model.stride_[:order]
    # A filter with its mean removed needs no centred patch.
    filters = (filters - filters.flatten(1).mean(1).view(-1, *[1] * (order + 1))).movedim(-1, 1)
    layout = torch.channels_last if order == 2 else torch.channels_last_3d
    convolve = functional.conv2d if order == 2 else functional.conv3d
    biases = torch.tensor(model.biases_).view(2, half)
    offset, factor = (torch.tensor(np.float32(a)) for a in (model.offset_, 1 / model.scale_))
    corners, starts, cells = geometry.pooling()
    segments = np.repeat(np.arange(len(starts) - 1), np.diff(starts))[np.argsort(corners)]
    pooling = torch.tensor(np.float32(cells.toarray()[:, segments]))

    def box_means(x: torch.Tensor) -> torch.Tensor:
        x = x.sum(-1)
        for mode, (side, step) in enumerate(zip(model.patch_shape_, stride, strict=False), 1):
            x = x.unfold(mode, side, step).sum(-1)
        return x.flatten(1)[..., None] / size

    def peer(dtype: torch.dtype, compiled: bool):
        weights, pool = filters.to(dtype).contiguous(memory_format=layout), pooling.to(dtype)

        def encode(x: torch.Tensor) -> torch.Tensor:
            x = (x - offset) * factor
            x = x if has_channels else x[..., None]
            gain = (box_means(x * x) - box_means(x) ** 2 + model.contrast_floor).rsqrt().to(dtype)
            z = convolve(x.to(dtype).movedim(-1, 1), weights, stride=stride)
            z = z.movedim(1, -1).flatten(1, -2) * gain
            codes = (biases[0].to(dtype) + z).relu_(), (biases[1].to(dtype) - z).relu_()
            return torch.cat([pool @ code for code in codes], -1).float().sqrt_().flatten(1)

        run = torch.inference_mode()(torch.compile(encode, dynamic=False) if compiled else encode)
        return lambda X: torch.cat([run(x) for x in torch.from_numpy(X).split(CHUNK)]).numpy()

    peers = {"PyTorch": peer(torch.float32, False), "torch.compile": peer(torch.float32, True)}
    if with_bfloat16:
        peers["torch.compile bfloat16"] = peer(torch.bfloat16, True)
    return peers


def fit(like: PatchAutoencoder, X: np.ndarray, goes_on: bool = False) -> torch.Tensor:
    """As many patches, normalised and whitened, and the same start and steps.

    goes_on: as partial_fit, with a known whitening, no start and one pass.
    """
    inner, rng = like.autoencoder_, np.random.default_rng(0)
    windows = sliding_window_view(X, like.patch_shape_, tuple(range(1, X.ndim)))
    places = tuple(rng.integers(n, size=50_000) for n in windows.shape[: X.ndim])
    patches = torch.from_numpy(windows[places]).flatten(1) / float(X[:100].std())
    patches = functional.layer_norm(patches, patches.shape[1:], eps=like.contrast_floor)
    patches -= patches.mean(0)
    if goes_on:
        patches = patches @ torch.tensor(like._whitening, dtype=torch.float32)
    else:
        values, vectors = torch.linalg.eigh(patches.T @ patches / len(patches))
        patches = patches @ (vectors * (values + like.whitening_floor).rsqrt() @ vectors.T)
    half, size = like._filters.shape
    atoms = functional.normalize(patches[:half])
    for _ in range(0 if goes_on else 4):
        responses = patches @ atoms.T
        winners = responses.abs().argmax(1)
        pulls = patches * responses.gather(1, winners[:, None])
        atoms = functional.normalize(atoms.index_add(0, winners, pulls))
    W = nn.Parameter(atoms)
    b, c = nn.Parameter(-torch.ones(half)), nn.Parameter(torch.zeros(size))
    optimiser = torch.optim.Adam([W, b, c], inner.learning_rate, fused=True)
    for _ in range(1 if goes_on else inner.n_epochs):
        for x in patches[torch.randperm(len(patches))].split(128):
            codes = functional.linear(x, W, b).relu_()
            loss = functional.mse_loss(torch.addmm(c, codes, W), x, reduction="sum") / 2
            optimiser.zero_grad()
            (loss + like.sparsity * codes.sum()).backward()
            optimiser.step()
    return W


def _block(n_inputs: int, n_outputs: int, pools: bool) -> nn.Module:
    convolution = nn.Conv2d(n_inputs, n_outputs, 3, padding=1, bias=False)
    pooling = [nn.MaxPool2d(2)] * pools
    return nn.Sequential(convolution, *pooling, nn.BatchNorm2d(n_outputs), nn.ReLU(inplace=True))


def _images(X: np.ndarray) -> torch.Tensor:
    return (torch.from_numpy(X).permute(0, 3, 1, 2) - 120.0) / 64  # channels last in memory


def trained_cnn(X: np.ndarray, y: np.ndarray, n_epochs: int, bfloat16: bool) -> nn.Module:
    """One cycle of Nesterov SGD with label smoothing. Its only augmentation is ours: the mirror."""
    torch.manual_seed(0)
    blocks = _block(3, 32, True), _block(32, 64, True), _block(64, 64, False), _block(64, 128, True)
    top = _block(128, 128, False), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
    network = nn.Sequential(*blocks, *top).to(memory_format=torch.channels_last)
    images, labels, size = _images(X), torch.from_numpy(y).long(), 64
    optimiser = torch.optim.SGD(
        network.parameters(), 0.1, 0.9, weight_decay=2e-3, nesterov=True, fused=True
    )
    steps = n_epochs * math.ceil(len(X) / size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 0.1, steps, pct_start=0.2, anneal_strategy="linear", cycle_momentum=False
    )
    for epoch in range(n_epochs):
        for batch in torch.randperm(len(X)).split(size):
            x, is_mirrored = images[batch], (batch + epoch) % 2 == 0  # by turns, not at random
            x[is_mirrored] = x[is_mirrored].flip(3)
            with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
                loss = functional.cross_entropy(network(x), labels[batch], label_smoothing=0.1)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
    return network.eval()


@torch.inference_mode()
def cnn_accuracy(network: nn.Module, X: np.ndarray, y: np.ndarray) -> float:
    logits = torch.cat([network(x) + network(x.flip(3)) for x in _images(X).split(100)])
    return float((logits.argmax(1).numpy() == y).mean())
