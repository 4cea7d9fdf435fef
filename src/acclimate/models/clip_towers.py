"""CLIP's two towers, computing only the tokens that reach their outputs."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from open_clip.transformer import VisionTransformer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from acclimate.errors import AcclimateError
from acclimate.models import precision

# Tokens that share one attention call, whose cost grows with their square.
_GROUP_TOKENS = 128
# Groups whose activations are held at once: about 0.6 GB for ViT-B's text tower.
_SPAN_GROUPS = 10
# Images in one pass on a CPU. More fall out of its caches.
_CPU_IMAGES = 4


class ImageTower(nn.Module):
    """Images to unit features, (N, D). A ViT's last block computes only the class token."""

    def __init__(self, visual: Any) -> None:
        super().__init__()
        self.visual = visual
        self.by_token = (
            isinstance(visual, VisionTransformer) and visual.pool_type == "tok" and visual.attn_pool is None
        )

    def forward(self, images: Tensor) -> Tensor:
        with precision.full(images.device):
            return F.normalize(self._first_token(images) if self.by_token else self._whole(images), dim=-1)

    def _whole(self, images: Tensor) -> Tensor:
        with precision.mixed(images.device):
            return self.visual(images).float()

    def _first_token(self, images: Tensor) -> Tensor:
        *blocks, last = self.visual.transformer.resblocks
        tokens = self.visual._embeds(images)
        with precision.mixed(images.device):
            for block in blocks:
                tokens = block(tokens)
            keys = last.ln_1(tokens)
            first = _after_attention(last, tokens[:, :1], last.attn(keys[:, :1], keys, keys))
        return self.visual.ln_post(first[:, 0]) @ self.visual.proj

    @torch.no_grad()
    def embed(self, images: Tensor) -> Tensor:
        """As calling it, in parts of the size that suits the device."""
        images = images.to(next(self.parameters()))
        return torch.cat([self(part) for part in images.split(_CPU_IMAGES if images.is_cpu else 256)])


class _Group(NamedTuple):
    """Some classes' own tokens, end to end: (T, W) embeddings, (T,) places in the class, and last tokens."""

    tokens: Tensor
    places: Tensor
    ends: Tensor
    sees: Tensor  # (T, T): a token attends to itself and to its class's earlier ones


class TextTower:
    """A prompt, (n, W), to each class's feature, (K, D), with the length of CLIP's logit scale.

    Class k's text is: start token, prompt, name, ".", end token. The tower is causal, so the start token and
    the prompt are computed once for all classes, and the padding after the end token not at all. Past a few
    hundred classes, activations are computed again in the backward pass, so that memory stops growing.
    """

    def __init__(self, text: Any, tokenizer: Any, classes: Sequence[str], longest_prompt: int) -> None:
        self.text = text
        self._tokenizer = tokenizer
        self._start = self._embed([tokenizer.sot_token_id])
        room = text.context_length - 1 - longest_prompt
        groups = [self._group(names) for names in _packed(_spell(tokenizer, classes, room))]
        self._spans = [groups[at : at + _SPAN_GROUPS] for at in range(0, len(groups), _SPAN_GROUPS)]

    def words(self, phrase: str) -> Tensor:
        """The prompt that spells `phrase`."""
        return self._embed(self._tokenizer.encode(phrase))

    def word_length(self) -> float:
        """The root mean square length of the vocabulary's embeddings."""
        table = self.text.token_embedding.weight
        return float(table.norm(dim=1).double().square().mean().sqrt())

    def __call__(self, prompt: Tensor) -> Tensor:
        prefix = torch.cat([self._start, prompt.to(self._start.device)])
        # Class features that are stored, and so shared between sites, are computed in float32.
        with precision.mixed(prefix.device) if prompt.requires_grad else nullcontext():
            parts = [
                checkpoint(self._encode, prefix, span, use_reentrant=False)
                if prefix.requires_grad and span is not self._spans[-1]
                else self._encode(prefix, span)
                for span in self._spans
            ]
        features, projection = self.text.ln_final(torch.cat(parts)), self.text.text_projection
        if projection is not None:
            features = projection(features) if isinstance(projection, nn.Linear) else features @ projection
        return F.normalize(features, dim=-1) * self.text.logit_scale.exp()

    def _encode(self, prefix: Tensor, groups: list[_Group]) -> Tensor:
        """The last block's output at each class's end token."""
        count, positions = len(prefix), self.text.positional_embedding
        own = [group.tokens + positions[count + group.places] for group in groups]
        tokens = torch.cat([prefix + positions[:count], *own])[None]
        sizes = [count, *map(len, own)]
        causal = torch.ones(count, count, dtype=torch.bool, device=prefix.device).tril()
        masks = [F.pad(group.sees, (count, 0), value=True) for group in groups]
        *blocks, last = self.text.transformer.resblocks
        for block in blocks:
            shared, *parts = block.ln_1(tokens).split(sizes, 1)
            attended = [block.attn(shared, attn_mask=causal)]
            attended += [
                _attend(block, part, shared, part, mask) for part, mask in zip(parts, masks, strict=True)
            ]
            tokens = _after_attention(block, tokens, torch.cat(attended, 1))
        shared, *parts = last.ln_1(tokens).split(sizes, 1)
        ends, attended = [], []
        for group, raw, part, mask in zip(groups, tokens.split(sizes, 1)[1:], parts, masks, strict=True):
            ends.append(raw[:, group.ends])
            attended.append(_attend(last, part[:, group.ends], shared, part, mask[group.ends]))
        return _after_attention(last, torch.cat(ends, 1), torch.cat(attended, 1))[0]

    def _embed(self, ids: list[int]) -> Tensor:
        return self.text.token_embedding.weight[ids]

    def _group(self, names: list[list[int]]) -> _Group:
        tokens = self._embed([each for name in names for each in name])
        lengths = torch.tensor([len(name) for name in names], device=tokens.device)
        owner = torch.repeat_interleave(lengths)
        places = torch.cat([torch.arange(len(name), device=tokens.device) for name in names])
        return _Group(tokens, places, lengths.cumsum(0) - 1, (owner[:, None] == owner).tril())


def _attend(block: Any, queries: Tensor, prefix: Tensor, own: Tensor, mask: Tensor) -> Tensor:
    keys = torch.cat([prefix, own], 1)
    return block.attn(queries, keys, keys, attn_mask=mask)


def _after_attention(block: Any, tokens: Tensor, attended: Tensor) -> Tensor:
    """The rest of a residual block. Only open_clip's custom blocks have `ln_attn`."""
    tokens = tokens + block.ls_1(block.ln_attn(attended) if hasattr(block, "ln_attn") else attended)
    return tokens + block.ls_2(block.mlp(block.ln_2(tokens)))


def _spell(tokenizer: Any, classes: Sequence[str], room: int) -> list[list[int]]:
    """Each class's own tokens."""
    spelt: dict[tuple[int, ...], str] = {}
    for name in classes:
        ids = (*tokenizer.encode(name.replace("_", " ") + "."), tokenizer.eot_token_id)
        if len(ids) > room:
            raise AcclimateError(
                f"The class name '{name:.80}' takes {len(ids)} tokens, and the prompt leaves {max(room, 0)}. "
                "Shorten it, or learn fewer tokens."
            )
        if ids in spelt:
            raise AcclimateError(
                f"The classes '{spelt[ids]}' and '{name}' read the same to CLIP, which ignores case and "
                "underscores. Give them different names."
            )
        spelt[ids] = name
    return [list(ids) for ids in spelt]


def _packed(names: list[list[int]]) -> Iterator[list[list[int]]]:
    group: list[list[int]] = []
    for name in names:
        if group and sum(map(len, group)) + len(name) > _GROUP_TOKENS:
            yield group
            group = []
        group.append(name)
    yield group
