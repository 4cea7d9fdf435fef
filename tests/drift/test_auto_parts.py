"""The parts of `auto` against plain, slow versions."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from acclimate.drift.auto import filters, memory
from acclimate.drift.auto.concentration import Concentration, class_directions, directions
from acclimate.drift.auto.layers import references
from acclimate.drift.auto.mirror import Mirror
from acclimate.drift.auto.realign import Realigner
from acclimate.drift.auto.signature import SIZE, signature
from acclimate.drift.auto.watch import Watch
from acclimate.models.network import Network

CPU, ONE = torch.device("cpu"), torch.tensor(1.0)


def traced(model):
    network = Network(model)
    network.trace(toys.shuffled(1, 0)[0])
    return network


@pytest.mark.parametrize("risk", [0.0, 0.5, 1e4])
def test_one_batch_is_normalised_by_its_own_statistics_as_far_as_they_are_trusted(risk):
    batch, network = 0.5 * toys.shuffled(32, 0)[0] + 1, traced(toys.trained())
    realigner = Realigner(network, references(network, {}))
    view = memory.Memory(CPU).meet(torch.zeros(32, SIZE), ONE)
    run = realigner.run(batch, view, F.pad(torch.full((33, 3), risk), (0, 0, 0, 1)), together=True)

    plain, values = copy.deepcopy(toys.trained()), batch
    for index, layer in enumerate(plain):
        if index in (1, 4, 7):  # Three of the four BatchNorm layers.
            variance, mean = torch.var_mean(values, (0, 2, 3), correction=0)
            old = layer.running_var + layer.eps
            ratio = (variance + layer.eps) / old
            shift = ((mean - layer.running_mean) ** 2 / old + ratio.log() ** 2 / 2).mean()
            spread = (values.mean((2, 3)).var(0, correction=0) / old).mean() + 0.15
            share = (1 - risk * spread / shift).clamp_min(0)
            torch.testing.assert_close(run.shift[0, index // 3], shift, atol=1e-4, rtol=1e-3)
            layer.running_mean = layer.running_mean.lerp(mean, share).detach()
            layer.running_var = (old * ratio**share - layer.eps).detach()
        values = layer(values)
    torch.testing.assert_close(run.logits, values, atol=2e-3, rtol=1e-3)
    torch.testing.assert_close(realigner.again(batch[3:5], run, torch.tensor([3, 4])), run.logits[3:5])


def test_deciding_at_once_equals_deciding_site_by_site():
    batch, network = toys.shuffled(48, 0)[0], traced(toys.trained())
    batch[::2] = toys.fog(batch[::2])
    realigner, slots = Realigner(network, references(network, {})), memory.Memory(CPU)
    looks, risks = signature(batch, toys.NORMALIZATION), torch.full((50, 3), 0.05)
    view = slots.meet(looks, ONE)
    first = realigner.run(batch, view, risks, together=True)
    realigner.sums = view.join(realigner.sums, first.rows)
    slots.accept(view)
    second = realigner.run(batch, slots.look(looks), risks, together=False)
    torch.testing.assert_close(second[:5], first[:5], atol=1e-3, rtol=1e-3)
    assert first.size > 0.1


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.floats(0.1, 8), st.integers(0, 999))
def test_the_memory_gives_weighted_means_of_what_it_was_shown(sizes, scatter, seed):
    torch.manual_seed(seed)
    slots, sums = memory.Memory(CPU), torch.zeros(memory.SLOTS + 1, 1)
    weights, seen = torch.zeros(memory.SLOTS + 1, 0), torch.zeros(0, 1)  # of every image, in every slot
    for size in sizes:
        view, values = slots.meet(scatter * torch.randn(size, SIZE), ONE), torch.randn(size, 1)
        weights, seen = torch.cat([weights * view.keep[:, None], view.members], 1), torch.cat([seen, values])
        each = view.weights.double() @ weights.double()
        old, new = view.reader()
        expected = each @ seen.double() / each.sum(1, keepdim=True)
        torch.testing.assert_close(old @ sums + new @ values, expected.float(), atol=1e-4, rtol=1e-3)
        sums = view.join(sums, values)
        slots.accept(view)
        torch.testing.assert_close(slots.counts, weights.sum(1))


def test_a_condition_outlasts_a_long_spell_of_another():
    slots, sums = memory.Memory(CPU), torch.zeros(memory.SLOTS + 1, 1)
    for place in (0, *[9] * 20):
        view = slots.meet(torch.full((50, SIZE), float(place)), ONE)
        sums = view.join(sums, torch.full((50, 1), place + 1.0))
        slots.accept(view)
    view = slots.look(torch.tensor([[0.0] * SIZE, [9.0] * SIZE]))
    torch.testing.assert_close(
        (view.reader()[0] @ sums)[:, 0], torch.tensor([1.0, 10.0, 10.0]), atol=0.01, rtol=0
    )
    assert view.weights[0] @ slots.counts > 35


def test_concentration_is_the_mean_likeness_of_pairs_of_predictions():
    network, logits = (
        traced(toys.trained()),
        8 * torch.randn(40, 8, generator=torch.Generator().manual_seed(0)),
    )
    vectors = directions(logits, class_directions(network))
    pairs = [a @ b for i, a in enumerate(vectors) for j, b in enumerate(vectors) if i != j]
    concentration = Concentration(network, None)
    torch.testing.assert_close(concentration.within(logits), torch.stack(pairs).mean())
    view = memory.Memory(CPU).meet(torch.zeros(80, SIZE), ONE)
    one, even = (30 * F.one_hot(labels, 8).float() for labels in (torch.full((80,), 2), torch.arange(80) % 8))
    assert (
        concentration.measured(view, one)[0].min() > 0.99
        and concentration.measured(view, even)[0].max() < 0.01
    )


def test_the_signature_tells_conditions_apart_better_than_images():
    torch.manual_seed(0)
    scales = [
        F.interpolate(torch.randn(20, 3, n, n), 64, mode="bicubic") / n**0.3 for n in (2, 4, 8, 16, 32, 64)
    ]
    clean = sum(scales)
    conditions = [clean, clean + torch.randn_like(clean), F.avg_pool2d(clean, 5, 1, 2), clean / 10]
    looks = torch.stack([signature(each, toys.NORMALIZATION) for each in conditions])
    nearest = torch.cdist(looks.flatten(0, 1), looks.mean(1)).argmin(1)
    assert torch.equal(nearest, torch.arange(4).repeat_interleave(20))
    assert signature(torch.zeros(2, 1, 1, 1), None).isfinite().all()


def test_the_filters_do_what_they_say():
    image = torch.rand(1, 1, 9, 9, generator=torch.Generator().manual_seed(0))
    padded = np.pad(image[0, 0].numpy(), 2, "edge")
    for axis, reduce in ((0, np.median), (1, np.median), (0, np.mean), (1, np.mean)):
        padded = reduce(np.lib.stride_tricks.sliding_window_view(padded, 3, axis), axis=-1)
    torch.testing.assert_close(filters.denoise(image)[0, 0], torch.from_numpy(padded))
    assert filters.sharpen(image).std() > 2 * image.std()
    torch.testing.assert_close(filters.sharpen(torch.ones(1, 1, 9, 9)), torch.ones(1, 1, 9, 9))
    deviation = torch.full((1, 1, 1, 1), 0.5)
    assert filters.stretch(image / 5, deviation).std(correction=0) * 0.5 == pytest.approx(0.24, abs=1e-4)
    torch.testing.assert_close(filters.stretch(image * 5, deviation), image * 5)


def test_the_mirror_serves_only_unsure_images_of_classes_that_pass_its_test():
    torch.manual_seed(0)
    mirror, swap, asked = Mirror(20), torch.tensor([1, 0, *range(2, 20)]), 0

    def mirrored(rows):
        nonlocal asked
        asked += len(rows)
        return logits[rows][:, swap] + 0.01

    for _ in range(40):
        logits = torch.randn(50, 20) + 6 * torch.rand(50, 1) * F.one_hot(torch.randint(20, (50,)), 20)
        refined = mirror.refine(logits, mirrored, 0.4)
    assert mirror.safe().tolist() == [False, False, *[True] * 18]
    changed, top = (refined != logits).any(1), logits.topk(2)
    assert (
        changed.any() and (top.indices[changed] > 1).all() and (top.values[changed].diff().abs() < 1.5).all()
    )
    torch.testing.assert_close(refined[changed][:, 2:], logits[changed][:, 2:] + 0.005)
    assert 0.25 < asked / 2000 <= 0.42


@pytest.mark.parametrize(
    ("adapted", "frozen", "verdict"),
    [
        (("varied", 6), ("varied", 2), "fine"),
        (("varied", 2), ("varied", 6), "worse"),
        (("one", 6), ("varied", 6), "collapsed"),
        (("one", 6), ("mostly one", 4), "fine"),
        (("varied", 4), ("one", 6), "frozen collapsed"),
        (("varied", 1), ("one", 6), "worse"),
    ],
)
def test_the_watch_tells_collapse_from_a_stream_of_one_class(adapted, frozen, verdict):
    torch.manual_seed(0)
    varied = torch.randint(1, 10, (960,))
    labels = {"varied": varied, "one": 0 * varied, "mostly one": varied * (torch.rand(960) < 0.4)}
    ours, theirs = (lead * F.one_hot(labels[name], 10).float() for name, lead in (adapted, frozen))
    watch = Watch(10)
    for part, other in zip(ours.split(96), theirs.split(96), strict=True):
        assert watch.compare(part, other.__getitem__)
    assert watch.verdict(1.0) == verdict


def test_a_layer_that_runs_twice_is_not_corrected():
    twice = nn.BatchNorm2d(3)
    network = traced(nn.Sequential(twice, twice, toys.untrained()))
    assert [site.name for site in references(network, {})] == ["2.1", "2.4", "2.7"]
