"""A detector with the layers and sizes of YOLOv8n, as a test model. It has no trained weights."""

# mypy: allow-subclassing-any
from __future__ import annotations

from typing import Any

import torch
from torch import nn

CLASSES, BINS, STRIDES = 80, 16, (8, 16, 32)


def conv(source: int, target: int, size: int = 3, stride: int = 1) -> Any:
    layer = nn.Conv2d(source, target, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(target), nn.SiLU())


def head(source: int, width: int, target: int) -> Any:
    return nn.Sequential(conv(source, width), conv(width, width), nn.Conv2d(width, target, 1))


class Stage(nn.Module):
    """Splits its channels, deepens one half, and joins every intermediate result."""

    def __init__(self, source: int, target: int, depth: int = 1, *, residual: bool = False) -> None:
        super().__init__()
        half = target // 2
        self.residual = residual
        self.first, self.last = conv(source, target, 1), conv((2 + depth) * half, target, 1)
        self.blocks = nn.ModuleList(nn.Sequential(conv(half, half), conv(half, half)) for _ in range(depth))

    def forward(self, x: Any) -> Any:
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]) if self.residual else block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = conv(3, 16, stride=2)
        self.backbone = nn.ModuleList(
            nn.Sequential(conv(width // 2, width, stride=2), Stage(width, width, depth, residual=True))
            for width, depth in ((32, 1), (64, 2), (128, 2), (256, 1))
        )
        self.before_pools, self.after_pools = conv(256, 128, 1), conv(512, 256, 1)
        self.up = nn.ModuleList([Stage(384, 128), Stage(192, 64)])
        self.shrink = nn.ModuleList([conv(64, 64, stride=2), conv(128, 128, stride=2)])
        self.down = nn.ModuleList([Stage(192, 128), Stage(384, 256)])
        self.boxes = nn.ModuleList(head(width, 64, 4 * BINS) for width in (64, 128, 256))
        self.scores = nn.ModuleList(head(width, CLASSES, CLASSES) for width in (64, 128, 256))

    def forward(self, images: Any) -> Any:
        levels = [self.stem(images)]
        for stage in self.backbone:
            levels.append(stage(levels[-1]))
        pools = [self.before_pools(levels.pop())]
        for _ in range(3):
            pools.append(nn.functional.max_pool2d(pools[-1], 5, 1, 2))
        coarse = [self.after_pools(torch.cat(pools, 1))]
        for stage in self.up:
            coarse.append(stage(torch.cat([nn.functional.interpolate(coarse[-1], scale_factor=2.0), levels.pop()], 1)))
        maps = [coarse.pop()]
        for shrink, stage in zip(self.shrink, self.down, strict=True):
            maps.append(stage(torch.cat([shrink(maps[-1]), coarse.pop()], 1)))
        return torch.cat([self._decode(level, features) for level, features in enumerate(maps)], 2)

    def _decode(self, level: int, features: Any) -> Any:
        batch, _, height, width = features.shape
        steps = [torch.arange(size, dtype=features.dtype) + 0.5 for size in (height, width)]
        rows, columns = torch.meshgrid(*steps, indexing="ij")
        centres = torch.stack([columns, rows]).view(1, 2, -1)
        odds = self.boxes[level](features).view(batch, 4, BINS, -1).transpose(1, 2).softmax(1)
        distances = nn.functional.conv2d(odds, torch.arange(BINS).float().view(1, BINS, 1, 1)).view(batch, 4, -1)
        before, after = distances.chunk(2, 1)
        boxes = torch.cat([centres + (after - before) / 2, before + after], 1) * STRIDES[level]
        return torch.cat([boxes, self.scores[level](features).view(batch, CLASSES, -1).sigmoid()], 1)
