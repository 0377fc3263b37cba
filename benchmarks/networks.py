"""The digital networks of the benchmarks. Each maps 28 × 28 images to ten logits."""

from itertools import pairwise

from torch import nn

IMAGE_SIZE = 28
CLASS_COUNT = 10
ATTENTION_HEAD_SIZE = 64


def build_mlp(*hidden_sizes, activation=nn.Sigmoid):
    model = nn.Sequential(nn.Flatten())
    for in_features, out_features in pairwise([IMAGE_SIZE**2, *hidden_sizes]):
        model.extend([nn.Linear(in_features, out_features), activation()])
    return model.append(nn.Linear(hidden_sizes[-1], CLASS_COUNT))


def build_lenet():
    model = nn.Sequential()
    for in_channels, out_channels in pairwise([1, 16, 32]):
        model.extend([nn.Conv2d(in_channels, out_channels, 5), nn.Tanh(), nn.MaxPool2d(2)])
    return model.extend([nn.Flatten(), nn.Linear(512, 128), nn.Tanh(), nn.Linear(128, CLASS_COUNT)])


def build_vgg():
    model = nn.Sequential()
    for in_channels, out_channels in pairwise([1, 48, 96, 144]):
        stage = [
            nn.Conv2d(in_channels, out_channels, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(out_channels, out_channels, 3, padding=1),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
        model.extend(stage)
    head = [nn.Flatten(), nn.Linear(1296, 384), nn.ReLU(), nn.Linear(384, CLASS_COUNT)]
    return model.extend(head)


class TransformerBlock(nn.Module):
    """A pre-norm block of self-attention and a feed-forward network of four times the width."""

    def __init__(self, width):
        super().__init__()
        self.qkv_projection = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.output_projection = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens):
        attention_output = nn.functional.scaled_dot_product_attention(
            *map(split_heads, self.qkv_projection(tokens).chunk(3, dim=2))
        )
        tokens = tokens + self.output_projection(merge_heads(attention_output))
        return tokens + self.feed_forward(tokens)


def split_heads(tensor):
    """Reshape (batch, tokens, width) to (batch, heads, tokens, head size)."""
    return tensor.unflatten(2, (-1, ATTENTION_HEAD_SIZE)).transpose(1, 2)


def merge_heads(tensor):
    """Invert `split_heads`."""
    return tensor.transpose(1, 2).flatten(2)


class Transformer(nn.Module):
    """An image classifier that treats each row of an image as one token."""

    def __init__(self, width, depth):
        super().__init__()
        self.embedding = nn.Linear(IMAGE_SIZE, width)
        self.head = nn.Linear(width, CLASS_COUNT)
        self.blocks = nn.ModuleList(TransformerBlock(width) for _ in range(depth))

    def forward(self, images):
        tokens = self.embedding(images.flatten(1, 2))
        for block in self.blocks:
            tokens = block(tokens)
        return self.head(tokens.mean(1))
