"""The architecture of the stored segmenter. It must not change while v1/ is kept."""

from torch import nn


def build():
    layers = []
    for before, after in ((3, 6), (6, 8)):
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(8, 3, 1), nn.Upsample(scale_factor=4, mode="bilinear")).eval()
