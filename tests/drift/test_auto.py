"""What `auto` promises, on streams of toy images."""

import copy

import pytest
import torch
import toys
from torch import nn

import acclimate


def auto(model=None, **options):
    return acclimate.adapt(model or toys.trained(), normalization=toys.NORMALIZATION, **options)


def kinds(adapter):
    return [event.kind for event in adapter.events]


def loss_to_frozen(images, labels, batch_size=64, model=None):
    """For each image, 1 where only `auto` is wrong and −1 where only the frozen model is."""
    model = model or toys.trained()
    return toys.errors(auto(model), images, labels, batch_size) - toys.errors(model, images, labels)


@pytest.mark.parametrize("batch_size", [1, 7, 64, 400])
def test_it_mends_fog_at_any_batch_size(batch_size):
    images, labels = toys.shuffled(400, 0)
    adapter = auto()
    assert toys.errors(toys.trained(), toys.fog(images), labels).mean() > 0.5
    assert toys.errors(adapter, toys.fog(images), labels, batch_size)[200:].mean() < 0.1
    assert "drift" in kinds(adapter) and adapter.status()["mode"] == "adapting"
    assert toys.errors(adapter.predict, toys.fog(images), labels).mean() < 0.1


@pytest.mark.parametrize("batch_size", [1, 100])
def test_clean_images_sorted_by_class_are_left_alone(batch_size):
    labels = torch.arange(8).repeat_interleave(100 if batch_size > 1 else 40)
    images = toys.stripes(labels, 0)
    adapter = auto()
    assert toys.errors(acclimate.adapt(toys.trained(), "norm"), images, labels, 20).mean() > 0.4
    assert (
        toys.errors(adapter, images, labels, batch_size).sum()
        <= toys.errors(toys.trained(), images, labels).sum() + 2
    )
    assert adapter.status()["leader"] == "frozen"


@pytest.mark.parametrize("main", range(8))
def test_a_sudden_run_of_one_class_is_not_taken_for_drift(main):
    labels = toys.shuffled(700, main)[1]
    labels[300:][torch.arange(400) % 20 > 0] = main
    loss = loss_to_frozen(toys.stripes(labels, 1), labels, 100)[300:]
    assert loss.mean() <= 0.01 and loss[labels[300:] != main].sum() <= 0


def test_bursts_of_near_duplicates_do_no_harm():
    images, labels = (each.repeat_interleave(40, 0) for each in toys.shuffled(16, 3))
    images = images + 0.02 * torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    assert loss_to_frozen(images, labels).mean() <= 0.01


def test_a_return_to_clean_images_and_blank_frames_do_no_harm():
    images, labels = toys.shuffled(1400, 4)
    images[:400] = toys.fog(images[:400])
    images[800:1000] = -2
    adapter = auto()
    wrong = toys.errors(adapter, images, labels, 50)
    frozen = toys.errors(toys.trained(), images, labels)
    for clean in (slice(400, 800), slice(1000, 1400)):
        assert wrong[clean].mean() <= frozen[clean].mean() + 0.01
    assert kinds(adapter).index("drift") < kinds(adapter).index("steady") and "dropped" not in kinds(adapter)


def test_one_frame_of_garbage_spoils_no_others():
    images, labels = toys.shuffled(512, 4)
    images[130] *= 1e8
    assert loss_to_frozen(images, labels).mean() <= 0.01


def test_interleaved_conditions_are_kept_apart():
    images, labels = toys.shuffled(800, 5, toys.SLANTED)
    images[::2] = toys.fog(images[::2])
    model = toys.trained(toys.SLANTED)
    assert toys.errors(model, images, labels).mean() > 0.2
    assert toys.errors(auto(model), images, labels)[400:].mean() < 0.1


@pytest.mark.parametrize("classes", [toys.SLANTED[:2], toys.SLANTED])
def test_classes_that_differ_by_mirror_image_are_never_averaged_with_it(classes):
    model = toys.trained(classes)
    images = toys.fog(
        toys.shuffled(640, 6, classes)[0]
        + torch.randn(640, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    )
    with_mirror, without = auto(model), auto(model, mirror=False)
    for batch in images.split(64):
        assert torch.equal(with_mirror(batch), without(batch))
    assert with_mirror.state_dict()["flip.tests"][1].min() > 1


def test_two_classes_in_long_runs_do_no_harm():
    labels = torch.tensor([0, 1, 0, 1]).repeat_interleave(150)
    images = toys.stripes(labels, 0, toys.SLANTED[:2])
    assert loss_to_frozen(images, labels, 100, toys.trained(toys.SLANTED[:2])).mean() <= 0.01


def test_a_layernorm_network_gains_without_calibration_and_with_it():
    model, (images, labels) = toys.trained(toys.SLANTED, toys.PixelNorm), toys.shuffled(640, 7, toys.SLANTED)
    assert toys.errors(model, 0.04 * images, labels).mean() > 0.4
    for calibration in (None, toys.shuffled(200, 8, toys.SLANTED)[0]):
        assert toys.errors(auto(model, calibration=calibration), 0.04 * images, labels)[320:].mean() < 0.15
    assert loss_to_frozen(images, labels, model=model).mean() <= 0.01


def test_calibration_on_a_skewed_mix_lets_it_mend_drift_in_that_mix():
    labels = toys.shuffled(900, 9)[1]
    labels[torch.arange(900) % 10 > 0] = 3
    images = toys.stripes(labels, 0)
    assert toys.errors(toys.trained(), toys.fog(images), labels).mean() > 0.5
    adapter = auto(calibration=images[:400])
    assert toys.errors(adapter, toys.fog(images[400:]), labels[400:])[250:].mean() < 0.1


@pytest.mark.parametrize(("drift", "most"), [(lambda images: images, 1.15), (toys.fog, 1.8)])
@pytest.mark.parametrize("effort", [None, 0])
def test_the_runs_stay_within_the_effort(drift, most, effort):
    model, runs = copy.deepcopy(toys.trained()), []
    model.register_forward_pre_hook(lambda _, inputs: runs.append(len(inputs[0])))
    adapter = auto(model, **{} if effort is None else {"effort": effort})
    images = drift(toys.shuffled(2048, 0)[0])
    adapter(images[:512]), runs.clear(), adapter(images[512:])
    assert sum(runs) / 1536 <= (most if effort is None else 1)


def test_a_network_with_no_head_or_images_is_served():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Tanh()).eval()
    batch = 3 * torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
    adapter = auto(model)
    assert adapter(batch).shape == (64, 4) and kinds(adapter) == ["drift"]
