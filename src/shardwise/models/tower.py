"""A vision tower at work on images of one size: its layers, the operators of its ends, and its counts."""

import math
from collections import Counter
from dataclasses import replace

from shardwise.models.architecture import Attention, Model, Tower
from shardwise.models.kernels import Stream
from shardwise.models.operators import Operator, Split, attention_block, mlp_block, normalize, projection


def image_grid(tokens: int) -> tuple[int, int]:
    """The rows and columns of tokens that are nearest to a square."""
    rows = next(rows for rows in range(math.isqrt(tokens), 0, -1) if tokens % rows == 0)
    return rows, tokens // rows


def sequences(tower: Tower, tokens: int) -> tuple[int, int]:
    """How many sequences an image of `tokens` makes, and their length. A tile has a class token too."""
    if tower.tile_tokens:
        return tokens // tower.tile_tokens, tower.tile_tokens * tower.merge**2 + 1
    return 1, tokens * tower.merge**2


def body(tower: Tower, tokens: int, name: str = "the vision tower") -> Model:
    """The tower's layers as a model, whose ends are `patch_block` and `merger_block`."""
    full = windowed = tower.layer
    if tower.window and isinstance(full.attention, Attention):
        window = round(
            math.prod(_mean_span(side, tower.window) for side in image_grid(tokens)) * tower.merge**2
        )
        windowed = replace(full, attention=replace(full.attention, window=window))
    return Model(
        name=name,
        family="vision",
        hidden=tower.hidden,
        vocab=1,
        layers=tuple(full if index in tower.full_layers else windowed for index in range(tower.depth)),
        positions="rope" if tower.rope else "none",
        norm=tower.norm,
        norm_bias=tower.norm == "layer",
        tied_embeddings=True,
    )


def patch_block(tower: Tower, split: Split) -> list[Operator]:
    """From pixels to the first layer's input. `split` is of the tower's sequences."""
    patches, size = split.batch * (split.seq_len - bool(tower.tile_tokens)), split.element_bytes
    inputs, hidden = tower.patch_values, tower.hidden
    positions = Stream(3 * split.tokens * hidden * size, launches=3)
    return [
        projection("patches", "linear", patches, inputs, hidden, tower.patch_bias, patches * inputs * size),
        Operator("positions", "pointwise", positions, tower.learned_vectors * hidden),
    ]


def merged(tower: Tower, split: Split) -> Split:
    """The same images, as the tokens that the language model sees."""
    return split._replace(
        seq_len=split.seq_len // tower.merge**2 if not tower.tile_tokens else tower.tile_tokens
    )


def merger_block(tower: Tower, split: Split) -> list[Operator]:
    """From layers' outputs to the language model's inputs. `split` is of the `merged` tokens."""
    tokens, size, patches = split.tokens, split.element_bytes, tower.merge**2
    joined, layered = tower.hidden * patches, replace(body(tower, 1), norm="layer", norm_bias=True)
    operators = [normalize("norm", layered, split, tokens * patches, tower.hidden)] * tower.final_norm
    if tower.tile_tokens:
        operators.append(Operator("pixel_shuffle", "pointwise", Stream(6 * tokens * joined * size, 3)))
    for merger in tower.mergers:
        normed = replace(layered, norm=merger.norm, norm_bias=merger.norm == "layer")
        rows, width = tokens * (patches if merger.norms_patches else 1), merger.width / split.tp
        inner_bytes = tokens * width * size
        operators += [
            normalize("norm", normed, split, rows, tower.hidden if merger.norms_patches else joined),
            projection("up", "column", tokens, joined, width, True, tokens * joined * size),
            Operator("activation", "pointwise", Stream(2 * inner_bytes), saved_bytes=inner_bytes),
            projection("down", "row", tokens, width, merger.outputs, True, inner_bytes),
        ]
    return operators


def feature_width(tower: Tower) -> int:
    """The numbers that the language model is given for each token of an image."""
    return sum(merger.outputs for merger in tower.mergers)


def tower_parameters(tower: Tower) -> int:
    """As transformers counts them, with the mergers."""
    encoder, mergers = _operators(tower, tower.tile_tokens or 1)
    return round(sum(count * operator.parameters for count, operator in (*encoder, *mergers)))


def tower_flops(tower: Tower, tokens: int) -> tuple[float, float]:
    """Matrix FLOPs of one image's forward pass: before the mergers, and in them."""
    encoder, mergers = (
        sum(count * operator.kernel.flops for count, operator in part) for part in _operators(tower, tokens)
    )
    return encoder, mergers


def _operators(tower: Tower, tokens: int) -> tuple[list[tuple[int, Operator]], ...]:
    model, split = body(tower, tokens), Split(*sequences(tower, tokens))
    encoder = [(1, operator) for operator in patch_block(tower, split)]
    for layer, count in Counter(model.layers).items():
        blocks = (*attention_block(model, layer, split), *mlp_block(model, layer, split))
        encoder += [(count, operator) for operator in blocks]
    return encoder, [(1, operator) for operator in merger_block(tower, merged(tower, split))]


def _mean_span(side: int, window: int) -> float:
    """The length of the window that the mean token is in; the last window along a side may be short."""
    whole, rest = divmod(side, window)
    return (whole * window**2 + rest**2) / side
