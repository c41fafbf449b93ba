"""The built-in networks. Layer order and attribute names are keys of stored weights."""

import math

from torch import Tensor, nn

InputShape = tuple[int, ...]
"""(channels, height, width), or (features,)"""


def build_linear(class_count: int, shape: tuple[int, ...]) -> nn.Module:
    layer = nn.Linear(math.prod(shape), class_count)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(nn.Flatten(), layer)


def build_mlp(class_count: int, shape: InputShape) -> nn.Module:
    hidden = [*_make_dense_block(math.prod(shape), 256), *_make_dense_block(256, 256)]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(256, class_count))


def build_fashion_cnn(class_count: int, shape: InputShape) -> nn.Module:
    stack, width = _make_convolution_stack(shape, (32, 64), pooling=3)
    hidden = [nn.Linear(width, 1152), nn.ReLU(True), nn.Linear(1152, 576), nn.ReLU(True)]
    return nn.Sequential(*stack, *hidden, nn.Linear(576, class_count))


def build_cnn8(class_count: int, shape: InputShape) -> nn.Module:
    stack, width = _make_convolution_stack(shape, (64, 128, 196), pooling=2)
    return nn.Sequential(*stack, *_make_dense_block(width, 256), nn.Linear(256, class_count))


def _make_dense_block(in_channels: int, out_channels: int) -> list[nn.Module]:
    return [nn.Linear(in_channels, out_channels), nn.BatchNorm1d(out_channels), nn.ReLU(True)]


def _make_convolution_stack(
    shape: InputShape, widths: tuple[int, ...], pooling: int
) -> tuple[list[nn.Module], int]:
    """Two convolutions and a pool for each width, flattened; and the number of outputs."""
    channels, *sides = shape
    layers: list[nn.Module] = []
    for width in widths:
        layers += [nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(True)]
        # ReLU and the maximum commute, and pooling first leaves ReLU a quarter of the values.
        layers += [nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)]
        layers += [nn.MaxPool2d(pooling, stride=2), nn.ReLU()]
        channels, sides = width, [(side - pooling) // 2 + 1 for side in sides]
    return [*layers, nn.Flatten()], channels * math.prod(sides)


class WideBlock(nn.Module):
    """Pre-activation. Where the width changes, the shortcut projects the activated input."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.activate = nn.Sequential(nn.BatchNorm2d(in_channels), nn.ReLU(True))
        self.residual = nn.Sequential(
            _make_convolution(in_channels, out_channels, 3, stride),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(True),
            _make_convolution(out_channels, out_channels, 3),
        )
        self.project: nn.Module | None = None
        if in_channels != out_channels:
            self.project = _make_convolution(in_channels, out_channels, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activate(x)
        return self.residual(activated) + (x if self.project is None else self.project(activated))


def build_wrn_40_2(class_count: int, shape: InputShape) -> nn.Module:
    layers: list[nn.Module] = [_make_convolution(shape[0], 16, 3)]
    for in_channels, width, stride in ((16, 32, 1), (32, 64, 2), (64, 128, 2)):
        layers.append(WideBlock(in_channels, width, stride))
        layers += [WideBlock(width, width, 1) for _ in range(5)]
    head = nn.Linear(128, class_count)
    nn.init.zeros_(head.bias)
    pooling = [nn.BatchNorm2d(128), nn.ReLU(True), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, *pooling, head)


def build_resnet34(class_count: int, shape: InputShape) -> nn.Module:
    """With the ImageNet stem, which the paper's Table 1 keeps even on 32-pixel images."""
    from torchvision import models

    network: nn.Module = models.resnet34(num_classes=class_count)
    network.conv1 = _make_convolution(shape[0], 64, 7, stride=2)
    return network


def build_resnet34_cifar(class_count: int, shape: InputShape) -> nn.Module:
    network = build_resnet34(class_count, shape)
    network.conv1, network.maxpool = _make_convolution(shape[0], 64, 3), nn.Identity()
    return network


def _make_convolution(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
) -> nn.Conv2d:
    padding = kernel_size // 2
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer
