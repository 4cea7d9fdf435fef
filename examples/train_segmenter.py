"""Train a small segmenter, a light decoder on a timm backbone, from folders of images and masks.

    python examples/train_segmenter.py camvid/day-train road.safetensors --test camvid/day-test
    acclimate init examples/train_segmenter.py:build road --weights road.safetensors \
        --classes examples/camvid.txt --size 240 320 --mean 0.485 0.456 0.406 --std 0.229 0.224 0.225

A folder holds images/NAME.jpg and masks/NAME.png. Mask values from `CLASSES` up are unlabelled.
"""

import argparse
from pathlib import Path

import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2.functional import pil_to_tensor

BACKBONE = "resnet18.tv_in1k"
CLASSES = 11
CROP = (160, 192)
NORMALIZE = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

Pair = tuple[tv_tensors.Image, tv_tensors.Mask]


def block(inputs: int, outputs: int, kernel: int = 3, dilation: int = 1) -> nn.Sequential:
    """Convolution, BatchNorm and ReLU."""
    convolution = nn.Conv2d(inputs, outputs, kernel, 1, dilation * (kernel // 2), dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def resize(maps: Tensor, like: Tensor) -> Tensor:
    """Scale `maps` to the height and width of `like`."""
    return functional.interpolate(maps, like.shape[2:], mode="bilinear")


class Segmenter(nn.Module):
    """The backbone's first three stages, merged from the coarsest to the finest."""

    def __init__(self, *, pretrained: bool) -> None:
        super().__init__()
        self.backbone = timm.create_model(BACKBONE, pretrained, features_only=True, out_indices=(1, 2, 3))
        fine, middle, coarse = self.backbone.feature_info.channels()
        self.context = nn.Sequential(block(coarse, 96, 1), block(96, 64, dilation=2))
        self.middle = nn.Sequential(block(64 + middle, 64, 1), block(64, 48))
        self.fine = nn.Sequential(block(48 + fine, 32, 1), block(32, 32))
        self.classifier = nn.Conv2d(32, CLASSES, 1)

    def forward(self, images: Tensor) -> Tensor:
        fine, middle, coarse = self.backbone(images)
        maps = self.middle(torch.cat([resize(self.context(coarse), middle), middle], 1))
        maps = self.fine(torch.cat([resize(maps, fine), fine], 1))
        return resize(self.classifier(maps), images)


def build() -> nn.Module:
    """The untrained network, for `acclimate init`."""
    return Segmenter(pretrained=False)


def read(folder: Path) -> list[Pair]:
    """Every image of `folder` with its mask, in which every unlabelled pixel is `CLASSES`."""
    pairs = []
    for path in sorted(folder.glob("images/[!.]*")):
        mask = pil_to_tensor(Image.open(folder / "masks" / f"{path.stem}.png")).clamp(max=CLASSES)
        pairs.append((tv_tensors.Image(Image.open(path).convert("RGB")), tv_tensors.Mask(mask)))
    return pairs


def stack(pairs: list[Pair]) -> tuple[Tensor, Tensor]:
    """Normalised images, (N, 3, H, W), and their masks, (N, H, W)."""
    images, masks = (torch.stack(part) for part in zip(*pairs, strict=True))
    return NORMALIZE(images / 255).contiguous(memory_format=torch.channels_last), masks[:, 0].long()


def train(model: Segmenter, pairs: list[Pair], steps: int, batch_size: int) -> None:
    """Train the decoder and the backbone's last stage. Leaving the rest frozen halves the time."""
    height = min(image.shape[1] for image, _ in pairs)
    augment = v2.Compose(
        [
            v2.RandomResize(int(0.8 * height), int(1.4 * height)),
            v2.RandomCrop(CROP, pad_if_needed=True, fill={tv_tensors.Mask: CLASSES, "others": 0}),
            v2.RandomHorizontalFlip(),
            v2.ColorJitter(brightness=0.3, contrast=0.3, saturation=0.3),
        ]
    )
    counts = sum(mask.flatten().bincount(minlength=CLASSES + 1)[:CLASSES] for _, mask in pairs)
    weight = 1 / (1.1 + counts / counts.sum()).log()  # rare classes count up to four times as much
    model.backbone.requires_grad_(False)
    last = model.backbone.layer3.requires_grad_()
    decoder = [value for name, value in model.named_parameters() if not name.startswith("backbone.")]
    optimizer = torch.optim.AdamW([{"params": decoder}, {"params": last.parameters()}], fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [5e-3, 5e-4], steps, pct_start=0.1)
    model.train()
    for step in range(1, steps + 1):
        images, masks = stack([augment(*pairs[index]) for index in torch.randint(len(pairs), (batch_size,))])
        loss = functional.cross_entropy(model(images), masks, weight, ignore_index=CLASSES)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step}/{steps}: loss {loss.item():.3f}", flush=True)


@torch.no_grad()
def mean_iou(model: nn.Module, pairs: list[Pair]) -> float:
    """The mean over classes of intersection over union, in per cent."""
    model.eval()
    counts = torch.zeros((CLASSES + 1) * CLASSES)
    for pair in pairs:
        image, mask = stack([pair])
        counts += (mask * CLASSES + model(image).max(1).indices).flatten().bincount(minlength=len(counts))
    confusion = counts.view(-1, CLASSES)[:CLASSES]
    return 100 * float(
        (confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())).nanmean()
    )


def main() -> None:
    """Train, save and score."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train", type=Path, help="the folder to train on")
    parser.add_argument("out", type=Path, help="the .safetensors file to write")
    parser.add_argument("--test", type=Path, help="a folder to score the result on")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.out.exists():
        parser.error(f"{options.out} exists. Name a new file.")
    # Training takes minutes, so every place is checked first.
    sets = [each for each in (options.train, options.test) if each]
    for folder in (options.out.parent, *(each / part for each in sets for part in ("images", "masks"))):
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder. Make it, or correct the path.")
    torch.manual_seed(options.seed)
    model = Segmenter(pretrained=True).to(memory_format=torch.channels_last)
    train(model, read(options.train), options.steps, options.batch_size)
    save_file({name: value.contiguous() for name, value in model.state_dict().items()}, options.out)
    if options.test:
        print(f"mIoU on {options.test}: {mean_iou(model, read(options.test)):.1f}")


if __name__ == "__main__":
    main()
